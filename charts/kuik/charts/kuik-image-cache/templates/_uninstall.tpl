{{- define "kuik.cache.uninstallRules" }}
- {apiGroups: [""], resources: [pods], verbs: [get, list, patch]}
- {apiGroups: [kuik.enix.io], resources: [cachedimages, repositories], verbs: [get, list, patch]}
- apiGroups: [admissionregistration.k8s.io]
  resources: [mutatingwebhookconfigurations]
  resourceNames: [kuik-image-cache]
  verbs: [get, patch]
{{- end }}

{{- define "kuik.cache.uninstallObjects" }}
{{- /* Only this Job can refuse, so it runs before any other controller has been stopped. */}}
{{- $rules := include "kuik.cache.uninstallRules" . | fromYamlArray }}
{{- $args := list (print "--restore=" .Values.restoreOnUninstall) }}
{{- include "kuik.uninstall" (dict "root" . "rules" $rules "args" $args "weight" 1) }}
{{- end }}
