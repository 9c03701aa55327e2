# Its health is that of its workloads, which are ready only when the controller can work.
apiVersion: argoproj.io/v1alpha1
kind: Application
metadata:
  name: kuik-node-eraser
  namespace: argocd
spec:
  project: default
  source:
    # Your copy of this repository.
    repoURL: https://git.example/platform/kuik
    targetRevision: main
    path: kustomize/overlays/node-eraser/prod
    kustomize:
      images: ["kuik-node-eraser=registry.example/kuik-node-eraser:0.2.0"]
  destination:
    server: https://kubernetes.default.svc
    namespace: kuik-node-eraser
  syncPolicy:
    automated: {prune: true, selfHeal: true}
    syncOptions: [ServerSideApply=true]
