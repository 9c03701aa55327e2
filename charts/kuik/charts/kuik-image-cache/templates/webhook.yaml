{{- $webhook := .Values.webhook }}
{{- $isAks := eq .Values.global.preset "aks" }}
{{- if $webhook.certManager }}
{{- include "kuik.file" (dict "root" . "file" "cert-manager") }}
{{- end }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: kuik-image-cache
  labels: {{- include "kuik.labels" . | nindent 4 }}
  {{- if or $webhook.certManager $isAks }}
  annotations:
    {{- if $webhook.certManager }}
    cert-manager.io/inject-ca-from: kuik-image-cache/kuik-image-cache
    {{- end }}
    {{- if $isAks }}
    admissions.enforcer/disabled: "true"
    {{- end }}
  {{- end }}
webhooks:
  - name: pods.kuik.enix.io
    admissionReviewVersions: [v1]
    # The controller writes caBundle.
    clientConfig:
      service: {name: kuik-image-cache, namespace: kuik-image-cache, path: /mutate}
    failurePolicy: Ignore
    timeoutSeconds: {{ $webhook.timeoutSeconds }}
    reinvocationPolicy: IfNeeded
    sideEffects: NoneOnDryRun
    namespaceSelector:
      matchExpressions:
        - {key: kubernetes.io/metadata.name, operator: NotIn, values: [kube-system, kuik-image-cache]}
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
