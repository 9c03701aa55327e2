apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: kuik-remote-sync
value: 1000000
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: kuik-remote-sync
  namespace: kuik-remote-sync
spec:
  podSelector: {}
  # Egress stays open: only you know where your registries and clusters are.
  policyTypes: [Ingress]
  ingress:
    - ports:
        - {port: admin}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: kuik-remote-sync
  namespace: kuik-remote-sync
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: kuik-remote-sync
      app.kubernetes.io/component: controller
