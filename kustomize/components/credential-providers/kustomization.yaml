# Runs the node's own credential provider plugins in the cache's pod. Patch the two host paths to those that your
# kubelets have in --image-credential-provider-config and --image-credential-provider-bin-dir.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - path: deployment.yaml
