//! Every relative link in the manual leads to a file, and to a heading that is there.

use std::fs;
use std::path::{Path, PathBuf};

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

fn pages_in(directory: &str) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = fs::read_dir(Path::new(ROOT).join(directory)).unwrap();
    let paths = entries.map(|entry| entry.unwrap().path());
    paths.filter(|path| path.extension().is_some_and(|extension| extension == "md"))
}

fn pages() -> Vec<PathBuf> {
    ["", "docs", "docs/reference"].into_iter().flat_map(pages_in).collect()
}

/// A page without its blocks of code, in which a `#` is no heading.
fn prose(page: &Path) -> String {
    fs::read_to_string(page).unwrap().split("```").step_by(2).collect()
}

/// The file that each relative link names, and its anchor or nothing.
fn links(page: &Path) -> Vec<(PathBuf, String)> {
    let text = prose(page);
    let targets = text.split("](").skip(1).filter_map(|rest| Some(rest.split_once(')')?.0));
    let parts = |target: &str| match target.split_once('#').unwrap_or((target, "")) {
        ("", anchor) => (page.to_owned(), anchor.to_owned()),
        (file, anchor) => (page.with_file_name(file), anchor.to_owned()),
    };
    targets.filter(|target| !target.contains("://")).map(parts).collect()
}

/// By GitHub's rule for making an anchor from a heading.
fn has_anchor(page: &Path, anchor: &str) -> bool {
    let is_kept = |c: char| c.is_alphanumeric() || " -_".contains(c);
    let text = prose(page);
    let mut headings = text.lines().filter_map(|line| line.strip_prefix('#')?.split_once(' '));
    headings.any(|(_, heading)| {
        heading.to_lowercase().replace(|c| !is_kept(c), "").replace(' ', "-") == anchor
    })
}

#[test]
fn every_link_and_anchor_resolves() {
    let mut broken = Vec::new();
    for page in pages() {
        for (file, anchor) in links(&page) {
            if !file.exists() || !(anchor.is_empty() || has_anchor(&file, &anchor)) {
                broken.push(format!("{}: {}#{anchor}", page.display(), file.display()));
            }
        }
    }
    assert!(broken.is_empty(), "{broken:#?}");
}

#[test]
fn the_front_page_leads_to_every_page() {
    let front = Path::new(ROOT).join("docs/README.md");
    let linked = Vec::from_iter(links(&front).into_iter().map(|(file, _)| file));
    let pages = ["docs", "docs/reference"].into_iter().flat_map(pages_in);
    let left_out = Vec::from_iter(pages.filter(|page| *page != front && !linked.contains(page)));
    assert!(linked.len() > 20 && left_out.is_empty(), "{left_out:#?}");
}
