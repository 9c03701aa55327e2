# For AKS. The controllers log in to ACR, and AKS leaves the webhook's selector as it is.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: DaemonSet, name: kuik-image-cache-proxy}
    patch: |
      apiVersion: apps/v1
      kind: DaemonSet
      metadata:
        name: kuik-image-cache-proxy
        annotations:
          kuik.enix.io/preset: aks
  - target: {kind: Deployment, name: "kuik-(image-cache|image-failover|node-eraser|remote-sync)"}
    patch: |
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --cloud-logins=azure}
  - target: {kind: MutatingWebhookConfiguration, name: "(zz-)?kuik-image-cache"}
    patch: |
      apiVersion: admissionregistration.k8s.io/v1
      kind: MutatingWebhookConfiguration
      metadata:
        name: kuik-image-cache
        annotations:
          admissions.enforcer/disabled: "true"
  # Without this label, a pod does not get the identity of its ServiceAccount.
  - target: {kind: Deployment, name: "kuik-(image-cache|tag-policy|image-failover|node-eraser|remote-sync)"}
    patch: |
      - {op: add, path: /spec/template/metadata/labels/azure.workload.identity~1use, value: "true"}
