{{- define "kuik.tags.tokenRules" }}
- {apiGroups: [""], resources: [serviceaccounts/token], verbs: [create]}
{{- end }}

{{- define "kuik.tags.uninstallRules" }}
- {apiGroups: [image.toolkit.fluxcd.io], resources: [imagerepositories, imagepolicies], verbs: [get, list, patch]}
{{- end }}

{{- define "kuik.tags.objects" }}
{{- $args := list "controller" }}
{{- $rules := list }}
{{- if .Values.workloadIdentity }}
{{- $args = append $args "--feature-gates=ObjectLevelWorkloadIdentity=true" }}
{{- $rules = include "kuik.tags.tokenRules" . | fromYamlArray }}
{{- end }}
{{- include "kuik.surroundings" (dict "root" . "priority" 1000000 "level" "restricted" "rules" $rules) }}
{{- include "kuik.deployment" (dict "root" . "own" (dict "args" $args)) }}
{{- include "kuik.uninstall" (dict "root" . "rules" (include "kuik.tags.uninstallRules" . | fromYamlArray)) }}
{{- end }}

{{- include "kuik.emit" (dict "root" . "template" "kuik.tags.objects") }}
