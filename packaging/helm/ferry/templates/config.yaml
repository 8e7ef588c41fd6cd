apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-config
data:
  {{- range $id := until (int .Values.replicas) }}
  {{- $host := include "ferry.host" (list $ $id) }}
  {{- $isController := lt $id (int $.Values.controllers) }}
  {{- with $.Values.listeners }}
  {{ $.Release.Name }}-{{ $id }}.properties: |
    node.id={{ $id }}
    process.roles=broker{{ if $isController }},controller{{ end }}
    listeners=CLIENTS://:{{ .clients.port }},INTERNAL://:{{ .internal.port }}{{ if $isController }},CONTROLLER://:{{ .controller.port }}{{ end }}
    advertised.listeners=CLIENTS://{{ $host }}:{{ .clients.port }},INTERNAL://{{ $host }}:{{ .internal.port }}
    {{- include "ferry.config" $ | nindent 4 }}
  {{- end }}
  {{- end }}
