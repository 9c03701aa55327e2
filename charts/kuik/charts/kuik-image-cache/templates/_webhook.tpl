{{- define "kuik.cache.webhookMetadata" }}
{{- $isAks := eq .Values.global.preset "aks" }}
labels: {{- include "kuik.labels" . | nindent 2 }}
{{- if or .Values.webhook.certManager $isAks }}
annotations:
  {{- if .Values.webhook.certManager }}
  cert-manager.io/inject-ca-from: {{ include "kuik.namespace" . }}/kuik-image-cache
  {{- end }}
  {{- if $isAks }}
  admissions.enforcer/disabled: "true"
  {{- end }}
{{- end }}
{{- end }}

{{- define "kuik.cache.webhookObjects" }}
{{- $webhook := .Values.webhook }}
{{- if $webhook.certManager }}
{{- include "kuik.file" (dict "root" . "file" "cert-manager") }}
{{- end }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: kuik-image-cache
  {{- include "kuik.cache.webhookMetadata" . | trim | nindent 2 }}
webhooks:
  - name: pods.kuik.enix.io
    admissionReviewVersions: [v1]
    # The controller writes caBundle.
    clientConfig:
      service: {name: kuik-image-cache, namespace: {{ include "kuik.namespace" . | quote }}, path: /mutate}
    failurePolicy: Ignore
    timeoutSeconds: {{ $webhook.timeoutSeconds }}
    reinvocationPolicy: IfNeeded
    sideEffects: NoneOnDryRun
    namespaceSelector:
      matchExpressions:
        - {key: kubernetes.io/metadata.name, operator: NotIn, values: {{ list "kube-system" (include "kuik.namespace" .) | uniq | toJson }}}
        - {key: kube-image-keeper.enix.io/image-caching-policy, operator: NotIn, values: [ignore]}
    objectSelector:
      matchExpressions:
        - {key: kube-image-keeper.enix.io/image-caching-policy, operator: NotIn, values: [ignore]}
        {{- with $webhook.matchExpressions }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    rules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [CREATE, UPDATE]
        resources: [pods, pods/ephemeralcontainers]
---
# Webhooks are called in the order of these names. This one changes an image's name after all others have seen it.
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: zz-kuik-image-cache
  {{- include "kuik.cache.webhookMetadata" . | trim | nindent 2 }}
webhooks:
  - name: images.kuik.enix.io
    admissionReviewVersions: [v1]
    clientConfig:
      service: {name: kuik-image-cache, namespace: {{ include "kuik.namespace" . | quote }}, path: /mutate-last}
    failurePolicy: Ignore
    timeoutSeconds: {{ $webhook.timeoutSeconds }}
    reinvocationPolicy: IfNeeded
    sideEffects: NoneOnDryRun
    namespaceSelector:
      matchExpressions:
        - {key: kubernetes.io/metadata.name, operator: NotIn, values: {{ list "kube-system" (include "kuik.namespace" .) | uniq | toJson }}}
    matchConditions:
      - name: is-to-be-rewritten-or-names-the-proxy
        expression: >-
          has(object.metadata.annotations) && 'kuik.enix.io/rewrite-pending' in object.metadata.annotations ||
          object.spec.containers.exists(c, c.image.startsWith('localhost:')) ||
          has(object.spec.initContainers) && object.spec.initContainers.exists(c, c.image.startsWith('localhost:')) ||
          has(object.spec.ephemeralContainers) && object.spec.ephemeralContainers.exists(c, c.image.startsWith('localhost:')) ||
          has(object.spec.volumes) && object.spec.volumes.exists(v, has(v.image) && v.image.reference.startsWith('localhost:'))
    rules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [CREATE, UPDATE]
        resources: [pods, pods/ephemeralcontainers]
{{- end }}
