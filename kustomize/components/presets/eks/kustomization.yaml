# For EKS with Amazon Linux. The controllers log in to ECR.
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
          kuik.enix.io/preset: eks
  - target: {kind: Deployment, name: "kuik-(image-cache|image-failover|node-eraser|remote-sync)"}
    patch: |
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --cloud-logins=aws}
