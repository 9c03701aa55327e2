apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: kuik-image-cache
webhooks:
  - name: pods.kuik.enix.io
    admissionReviewVersions: [v1]
    # The controller writes caBundle.
    clientConfig:
      service: {name: kuik-image-cache, namespace: kuik-image-cache, path: /mutate}
    # With no replica to answer, pods are admitted as they are. One that then fails to pull is repaired.
    failurePolicy: Ignore
    timeoutSeconds: 3
    # Sees the sidecars that later webhooks add.
    reinvocationPolicy: IfNeeded
    sideEffects: NoneOnDryRun
    namespaceSelector:
      matchExpressions:
        - {key: kubernetes.io/metadata.name, operator: NotIn, values: [kube-system, kuik-image-cache]}
        - {key: kube-image-keeper.enix.io/image-caching-policy, operator: NotIn, values: [ignore]}
    objectSelector:
      matchExpressions:
        - {key: kube-image-keeper.enix.io/image-caching-policy, operator: NotIn, values: [ignore]}
    rules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [CREATE, UPDATE]
        resources: [pods, pods/ephemeralcontainers]
---
# Webhooks are called in the order of these names. This one changes an image's name after all others have seen it.
# It also takes the proxy's name for a private image from a pod that may not have it, even one that opts out.
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: zz-kuik-image-cache
webhooks:
  - name: images.kuik.enix.io
    admissionReviewVersions: [v1]
    clientConfig:
      service: {name: kuik-image-cache, namespace: kuik-image-cache, path: /mutate-last}
    failurePolicy: Ignore
    timeoutSeconds: 3
    reinvocationPolicy: IfNeeded
    sideEffects: NoneOnDryRun
    namespaceSelector:
      matchExpressions:
        - {key: kubernetes.io/metadata.name, operator: NotIn, values: [kube-system, kuik-image-cache]}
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
