{{- with .Values.migration }}
{{- if .playbook }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $.Release.Name }}-playbook
data:
  migration.yaml: {{ toJson .playbook }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ $.Release.Name }}-migration
  annotations:
    # A rollback needs the journal.
    helm.sh/resource-policy: keep
spec: {{- include "ferry.claim" .storage | nindent 2 }}
---
apiVersion: batch/v1
kind: Job
metadata:
  # A Job cannot be changed, so other values make another. It goes on from the same journal.
  name: {{ $.Release.Name }}-migrate-{{ list . $.Values.image $.Values.nodeSelector $.Values.tolerations | toJson | sha256sum | trunc 8 }}
spec:
  backoffLimit: 6
  podFailurePolicy:
    rules:
      - action: Ignore
        onPodConditions: [{ type: DisruptionTarget }]
      # A wrong playbook or a finding needs a person.
      - action: FailJob
        onExitCodes: { operator: In, values: [2, 3] }
  template:
    spec:
      {{- include "ferry.pod" $ | nindent 6 }}
      restartPolicy: Never
      containers:
        - name: migrate
          {{- include "ferry.container" (list $.Values.image .) | nindent 10 }}
          command: [migrate]
          args: [run, /etc/ferry/config/migration.yaml, --state-dir, /var/lib/ferry/state, --wait-for-approval]
      volumes:
        - name: data
          persistentVolumeClaim: { claimName: {{ $.Release.Name }}-migration }
        - name: config
          configMap: { name: {{ $.Release.Name }}-playbook }
        {{- include "ferry.secretVolumes" . | nindent 8 }}
{{- end }}
{{- end }}
