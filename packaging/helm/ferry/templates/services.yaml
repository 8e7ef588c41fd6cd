apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-nodes
spec:
  clusterIP: None
  # No pod is ready until the controllers have found each other.
  publishNotReadyAddresses: true
  selector: {{- include "ferry.selector" . | nindent 4 }}
  ports:
    - { name: metrics, port: {{ .Values.metricsPort }} }
---
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}
spec:
  selector: {{- include "ferry.selector" . | nindent 4 }}
  ports:
    - { name: clients, port: {{ .Values.listeners.clients.port }} }
