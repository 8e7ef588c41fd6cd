apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ .Release.Name }}
spec:
  serviceName: {{ .Release.Name }}-nodes
  replicas: {{ .Values.replicas }}
  # A broker is ready only once most controllers run.
  podManagementPolicy: Parallel
  minReadySeconds: {{ .Values.minReadySeconds }}
  selector:
    matchLabels: {{- include "ferry.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "ferry.selector" . | nindent 8 }}
      annotations:
        checksum/config: {{ print (include "ferry.config" .) (toJson .Values.listeners) | sha256sum | quote }}
    spec:
      {{- include "ferry.pod" . | nindent 6 }}
      terminationGracePeriodSeconds: {{ .Values.terminationGracePeriodSeconds }}
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels: {{- include "ferry.selector" . | nindent 20 }}
      containers:
        - name: ferry
          {{- include "ferry.container" (list .Values.image .Values) | nindent 10 }}
          command: [ferry-broker, start]
          env:
            - name: POD_NAME
              valueFrom: { fieldRef: { fieldPath: metadata.name } }
          args: ["/etc/ferry/config/$(POD_NAME).properties"]
          ports:
            {{- range $name, $listener := .Values.listeners }}
            - { name: {{ $name }}, containerPort: {{ $listener.port }} }
            {{- end }}
            - { name: metrics, containerPort: {{ .Values.metricsPort }} }
          livenessProbe:
            httpGet: { path: /health, port: metrics }
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: { path: /ready, port: metrics }
            timeoutSeconds: 5
            periodSeconds: 5
      volumes:
        - name: config
          configMap: { name: {{ .Release.Name }}-config }
        {{- include "ferry.secretVolumes" .Values | nindent 8 }}
  volumeClaimTemplates:
    - metadata: { name: data }
      spec: {{- include "ferry.claim" .Values.storage | nindent 8 }}
