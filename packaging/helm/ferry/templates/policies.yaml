apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ .Release.Name }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "ferry.selector" . | nindent 6 }}
{{- if .Values.networkPolicy }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .Release.Name }}
spec:
  podSelector:
    matchLabels: {{- include "ferry.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - port: {{ .Values.listeners.clients.port }}
        - port: {{ .Values.metricsPort }}
    - from:
        - podSelector:
            matchLabels: {{- include "ferry.selector" . | nindent 14 }}
{{- end }}
