{{- define "ferry.selector" -}}
app.kubernetes.io/name: ferry
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/component: node
{{- end }}

{{/* It takes the chart's context and a node's id. */}}
{{- define "ferry.host" -}}
{{- $root := index . 0 -}}
{{ $root.Release.Name }}-{{ index . 1 }}.{{ $root.Release.Name }}-nodes.{{ $root.Release.Namespace }}.svc.{{ $root.Values.clusterDomain }}
{{- end }}

{{/* The configs that all nodes share. */}}
{{- define "ferry.config" -}}
{{- $controllers := int .Values.controllers }}
{{- if or (lt $controllers 1) (gt $controllers (int .Values.replicas)) }}
{{- fail "set controllers to between 1 and replicas" }}
{{- end }}
{{- $ports := list .Values.metricsPort }}
{{- range .Values.listeners }}
{{- $ports = append $ports .port }}
{{- end }}
{{- if ne (len $ports) (len (uniq (toStrings $ports))) }}
{{- fail "give each listener, and metricsPort, a port of its own" }}
{{- end }}
{{- if gt (len .Release.Name) 46 }}
{{- fail "give the release a name of at most 46 characters, so that the Job's name fits" }}
{{- end }}
{{- $voters := list }}
{{- range $id := until $controllers }}
{{- $voters = append $voters (printf "%d@%s:%d" $id (include "ferry.host" (list $ $id)) (int $.Values.listeners.controller.port)) }}
{{- end }}
{{- $copies := min 3 (int .Values.replicas) -}}
cluster.id={{ required "set clusterId; `ferry-broker random-uuid` makes one" .Values.clusterId }}
controller.quorum.voters={{ join "," $voters }}
controller.listener.names=CONTROLLER
inter.broker.listener.name=INTERNAL
{{- with .Values.listeners }}
listener.security.protocol.map=CLIENTS:{{ .clients.protocol }},INTERNAL:{{ .internal.protocol }},CONTROLLER:{{ .controller.protocol }}
{{- end }}
log.dirs=/var/lib/ferry/data
metrics.listener=0.0.0.0:{{ .Values.metricsPort }}
config.providers=env
default.replication.factor={{ $copies }}
offsets.topic.replication.factor={{ $copies }}
transaction.state.log.replication.factor={{ $copies }}
mirror.state.topic.replication.factor={{ $copies }}
min.insync.replicas={{ max 1 (sub $copies 1) }}
transaction.state.log.min.isr={{ max 1 (sub $copies 1) }}
{{- include "ferry.properties" (list "" .Values.config) }}
{{- end }}

{{/* It takes the start of each key, and a map. Helm makes nested maps of `--set config.a.b=c`. */}}
{{- define "ferry.properties" -}}
{{- $start := index . 0 }}
{{- range $name, $value := index . 1 }}
{{- $key := print $start $name }}
{{- if kindIs "map" $value }}
{{- include "ferry.properties" (list (print $key ".") $value) }}
{{- else if not (kindIs "invalid" $value) }}
{{- if not (regexMatch `^[\w.-]+$` $key) }}
{{- fail (printf "%q in config is no key of a broker; use letters, digits, dots, - and _" $key) }}
{{- end }}
{{- if regexMatch `^((metadata\.)?log\.dirs?|(node|broker|cluster)\.id|process\.roles|(advertised\.)?listeners|metrics\.listener|listener\.security\.protocol\.map|(inter\.broker|controller)\.listener\.names?|controller\.quorum\.(voters|bootstrap\.servers))$` $key }}
{{- fail (printf "the chart sets %s itself; take it out of config, and see values.yaml" $key) }}
{{- end }}
{{- $items := eq $key "config.providers" | ternary (list "env") list }}
{{- range $item := kindIs "slice" $value | ternary $value (list $value) }}
{{- if and (kindIs "float64" $item) (gt (maxf $item (mulf $item -1)) 9007199254740991.0) }}
{{- fail (printf "Helm would round the value of %s; put it in quotes" $key) }}
{{- end }}
{{- /* Helm would write a large number with an exponent. */}}
{{- $items = append $items (kindIs "string" $item | ternary $item (toJson $item)) }}
{{- end }}
{{- $text := join (eq $key "super.users" | ternary ";" ",") $items }}
{{- if regexMatch `[^\t\n\r\x20-\x7e\x{a0}-\x{ffff}]` $text }}
{{- fail (printf "a properties file cannot hold the value of %s; give it in secretVariables" $key) }}
{{- end }}
{{- /* Go escapes the other characters as a properties file does. */}}
{{ $key }}={{ printf "%+q" $text | trimPrefix `"` | trimSuffix `"` }}
{{- end }}
{{- end }}
{{- end }}

{{- define "ferry.pod" -}}
# A Service's variables could be taken for configs.
enableServiceLinks: false
automountServiceAccountToken: false
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: { type: RuntimeDefault }
imagePullSecrets:
  {{- range .Values.image.pullSecrets }}
  - {{ kindIs "string" . | ternary (dict "name" .) . | toJson }}
  {{- end }}
nodeSelector: {{ toJson .Values.nodeSelector }}
tolerations: {{ toJson .Values.tolerations }}
{{- end }}

{{/* It takes the image's values, and those of the nodes or of the migration. */}}
{{- define "ferry.container" -}}
{{- $image := index . 0 }}
{{- $own := index . 1 -}}
image: {{ $image.name | quote }}
imagePullPolicy: {{ $image.pullPolicy }}
securityContext:
  allowPrivilegeEscalation: false
  capabilities: { drop: [ALL] }
resources: {{ toJson $own.resources }}
envFrom:
  {{- range $own.secretVariables }}
  - secretRef: { name: {{ quote . }} }
  {{- end }}
volumeMounts:
  - { name: data, mountPath: /var/lib/ferry }
  - { name: config, mountPath: /etc/ferry/config, readOnly: true }
  {{- range $place, $name := $own.secrets }}
  - { name: secret-{{ $place }}, mountPath: "/etc/ferry/secrets/{{ $name }}", readOnly: true }
  {{- end }}
{{- end }}

{{- define "ferry.secretVolumes" -}}
{{- range $place, $name := .secrets }}
- name: secret-{{ $place }}
  secret: { secretName: {{ quote $name }}, defaultMode: 288 }
{{- end }}
{{- end }}

{{- define "ferry.claim" -}}
accessModes: [ReadWriteOnce]
{{- with .className }}
storageClassName: {{ quote . }}
{{- end }}
resources:
  requests: { storage: {{ quote .size }} }
{{- end }}
