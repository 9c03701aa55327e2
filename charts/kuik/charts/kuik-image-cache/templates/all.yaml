{{- range list "controller" "routers" "proxy" "webhook" "uninstall" }}
{{- include "kuik.emit" (dict "root" $ "template" (printf "kuik.cache.%sObjects" .)) }}
{{- end }}
