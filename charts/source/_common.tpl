{{/* What all six charts have in common. */}}

{{/*
Renders the objects of the named `template`, with the common labels and annotations. Every object of a chart goes through
this. A label or an annotation of the chart's own is never replaced.
*/}}
{{- define "kuik.emit" }}
{{- $global := .root.Values.global }}
{{- include "kuik.refuseSlips" .root }}
{{- range include .template .root | splitList "\n---\n" }}
{{- $object := fromYaml . }}
{{- with $object.Error }}
{{- fail . }}
{{- end }}
{{- if $object }}
{{- $owners := list $object }}
{{- if has $object.kind (list "Deployment" "DaemonSet" "Job") }}
{{- $owners = append $owners $object.spec.template }}
{{- end }}
{{- range $owner := $owners }}
{{- range $field, $common := dict "labels" $global.commonLabels "annotations" $global.commonAnnotations }}
{{- if $common }}
{{- $_ := set $owner.metadata $field (merge (get $owner.metadata $field | default dict) $common) }}
{{- end }}
{{- end }}
{{- end }}
---
{{ toYaml $object }}
{{- end }}
{{- end }}
{{- end }}

{{/*
Refuses what a schema cannot. A parent chart passes on all its globals, so an unknown one is refused only if it is a letter
away from one of ours, which is not set. A parent's httpProxy is its own, and no slip for http_proxy.
*/}}
{{- define "kuik.refuseSlips" }}
{{- if and (hasKey .Values "enabled") (not .Values.enabled) }}
{{- fail (printf "%s has enabled: false, which only the condition of a parent chart's dependency can act on" .Chart.Name) }}
{{- end }}
{{- $ours := index .Chart.Annotations "kuik.dev/globals" | splitList "," }}
{{- range $key := keys .Values.global | sortAlpha }}
{{- range $known := $ours }}
{{- $isParents := and (not $.Chart.IsRoot) (contains "_" $known) (not (contains "_" $key)) }}
{{- if not (or (has $key $ours) $isParents (include "kuik.isSet" (get $.Values.global $known))) }}
{{- $spellings := include "kuik.spellings" $known | splitList " " }}
{{- range include "kuik.spellings" $key | splitList " " }}
{{- if has . $spellings }}
{{- fail (printf "global.%s is no value of kuik's, but global.%s is" $key $known) }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}

{{/* This is empty for a value that is empty, or for authorities that name no source. */}}
{{- define "kuik.isSet" }}
{{- if kindIs "map" . }}
{{- if omit . "keys" | values | compact }}true{{ end }}
{{- else if . }}true{{ end }}
{{- end }}

{{/* A word in lower case, and what it becomes without each one of its letters. Spaces part them. */}}
{{- define "kuik.spellings" }}
{{- $word := lower . }}
{{- $word }}
{{- range until (len $word) }} {{ substr 0 . $word }}{{ substr (add1 . | int) (len $word) $word }}{{ end }}
{{- end }}
