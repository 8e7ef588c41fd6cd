// Keeps a status page up to date in place, so that scrolling, focus, typed text and open tables
// stay as they are. When it cannot, it says so.

const INTERVAL_MS = 2000;
const TIMEOUT_MS = 6000;

const notice = /** @type {HTMLElement} */ (document.getElementById("stale"));
const main = /** @type {HTMLElement} */ (document.querySelector("main"));
let refreshedAt = new Date();
let latestRequest = 0;

/** @param {Node} node */
function keyOf(node) {
  return node instanceof Element ? `${node.nodeName}#${node.id}` : node.nodeName;
}

/**
 * Makes `old` equal to `fresh`, and keeps each node that both have.
 * @param {Node} old
 * @param {Node} fresh
 */
function update(old, fresh) {
  if (old instanceof HTMLInputElement || old.isEqualNode(fresh)) return;
  if (!(old instanceof Element && fresh instanceof Element)) {
    old.nodeValue = fresh.nodeValue;
    return;
  }
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open") continue;
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }

  /** @type {Map<string, ChildNode[]>} */
  const spare = new Map();
  for (const child of [...old.childNodes].reverse()) {
    const alike = spare.get(keyOf(child)) ?? [];
    alike.push(child);
    spare.set(keyOf(child), alike);
  }
  const children = [...fresh.childNodes].map((child) => {
    const kept = spare.get(keyOf(child))?.pop();
    if (kept) update(kept, child);
    return kept ?? child;
  });
  for (const child of [...spare.values()].flat()) child.remove();
  let next = old.firstChild;
  for (const child of children) {
    if (child === next) next = child.nextSibling;
    else old.insertBefore(child, next);
  }
}

function showStale() {
  const time = refreshedAt.toISOString().replace(/\.\d+/, "");
  const text = `STALE: migrate status has not answered since ${time}. Nothing below is current.`;
  if (notice.textContent !== text) notice.textContent = text;
  notice.hidden = false;
}

async function refresh() {
  const request = ++latestRequest;
  try {
    const answer = await fetch(location.href, { signal: AbortSignal.timeout(TIMEOUT_MS) });
    const page = new DOMParser().parseFromString(await answer.text(), "text/html");
    const fresh = page.querySelector("main");
    if (request !== latestRequest) return;
    if (!fresh) throw new Error("the answer is no page");
    const focused = document.activeElement;
    update(main, fresh);
    // A row that has moved among the others has lost the focus.
    if (focused instanceof HTMLElement && focused !== document.activeElement) {
      focused.focus({ preventScroll: true });
    }
    refreshedAt = new Date();
    notice.hidden = true;
  } catch {
    if (request === latestRequest) showStale();
  }
}

async function keepRefreshing() {
  await refresh();
  setTimeout(keepRefreshing, INTERVAL_MS);
}

/** The browser's own reload keeps the scrolling and the address. This keeps the rest. */
function rememberAcrossReloads() {
  const key = location.pathname;
  /** @type {{ open?: Record<string, boolean>, focus?: string }} */
  const saved = JSON.parse(sessionStorage.getItem(key) ?? "{}");
  const tables = () => [...document.querySelectorAll("details")];
  for (const table of tables()) table.open = saved.open?.[table.id] ?? table.open;
  if (saved.focus) document.getElementById(saved.focus)?.focus({ preventScroll: true });
  addEventListener("pagehide", () => {
    const open = Object.fromEntries(tables().map((table) => [table.id, table.open]));
    sessionStorage.setItem(key, JSON.stringify({ open, focus: document.activeElement?.id }));
  });
}

document.addEventListener("input", ({ target }) => {
  if (!(target instanceof HTMLInputElement)) return;
  history.replaceState(null, "", `?${new URLSearchParams({ [target.name]: target.value })}`);
  void refresh();
});

// A hidden tab's timers may have slept for hours.
document.addEventListener("visibilitychange", () => {
  if (document.hidden) return;
  if (Date.now() - refreshedAt.getTime() > INTERVAL_MS + TIMEOUT_MS) showStale();
  void refresh();
});

setTimeout(keepRefreshing, INTERVAL_MS);
rememberAcrossReloads();
