{{- define "kuik.eraser.controller" }}
args:
  - controller
  - --config=/config/controller_manager_config.yaml
  {{- include "kuik.cloudLogins" . | nindent 2 }}
  {{- if eq .Values.global.preset "openshift" }}
  - --agent-selinux-type=spc_t
  {{- end }}
env:
  - name: KUIK_POD_NAME
    valueFrom:
      fieldRef: {fieldPath: metadata.name}
volumeMounts:
  - {name: config, mountPath: /config, readOnly: true}
volumes:
  - name: config
    configMap: {name: eraser-manager-config, optional: true}
{{- end }}

{{- define "kuik.eraser.objects" }}
{{- include "kuik.surroundings" (dict "root" . "priority" 1000000 "level" "privileged" "accounts" (list "-agent")) }}
{{- include "kuik.deployment" (dict "root" . "own" (include "kuik.eraser.controller" . | fromYaml)) }}
{{- include "kuik.uninstall" (dict "root" .) }}
{{- with .Values.config }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: eraser-manager-config
  namespace: {{ include "kuik.namespace" $ | quote }}
data:
  controller_manager_config.yaml: |
    {{- merge (deepCopy .) (dict "apiVersion" "eraser.sh/v1alpha3" "kind" "EraserConfig") | toYaml | nindent 4 }}
{{- end }}
{{- end }}

{{- include "kuik.emit" (dict "root" . "template" "kuik.eraser.objects") }}
