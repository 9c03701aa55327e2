# Its health is that of its workloads, which are ready only when the controller can work.
apiVersion: argoproj.io/v1alpha1
kind: Application
metadata:
  name: kuik-image-failover
  namespace: argocd
spec:
  project: default
  source:
    # Your copy of this repository.
    repoURL: https://git.example/platform/kuik
    targetRevision: main
    path: kustomize/overlays/image-failover/prod
    kustomize:
      images: ["kuik-image-failover=registry.example/kuik-image-failover:0.2.0"]
  destination:
    server: https://kubernetes.default.svc
    namespace: kuik-image-failover
  syncPolicy:
    automated: {prune: true, selfHeal: true}
    syncOptions: [ServerSideApply=true]
