# Its health is that of its workloads, which are ready only when the controller can work.
apiVersion: argoproj.io/v1alpha1
kind: Application
metadata:
  name: kuik-remote-sync
  namespace: argocd
spec:
  project: default
  source:
    # Your copy of this repository.
    repoURL: https://git.example/platform/kuik
    targetRevision: main
    path: kustomize/overlays/remote-sync/prod
    kustomize:
      images: ["kuik-remote-sync=registry.example/kuik-remote-sync:0.2.0"]
  destination:
    server: https://kubernetes.default.svc
    namespace: kuik-remote-sync
  syncPolicy:
    automated: {prune: true, selfHeal: true}
    syncOptions: [ServerSideApply=true]
