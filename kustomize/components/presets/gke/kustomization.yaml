# For GKE. The controllers log in to Google's registries, and the webhook has a port that a private cluster's firewall
# leaves open. Its mirror is the component platform-mirror.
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
          kuik.enix.io/preset: gke
  - target: {kind: Deployment, name: "kuik-(image-cache|image-failover|node-eraser|remote-sync)"}
    patch: |
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --cloud-logins=gcp}
  - target: {kind: Deployment, name: kuik-image-cache}
    patch: |
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: "--webhook-addr=[::]:10250"}
      - {op: test, path: /spec/template/spec/containers/0/ports/2/name, value: webhook}
      - {op: replace, path: /spec/template/spec/containers/0/ports/2/containerPort, value: 10250}
  - target: {kind: Deployment, name: kuik-image-cache-router}
    patch: |
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: "--webhook-addr=[::]:10250"}
      - {op: test, path: /spec/template/spec/containers/0/ports/1/name, value: webhook}
      - {op: replace, path: /spec/template/spec/containers/0/ports/1/containerPort, value: 10250}
