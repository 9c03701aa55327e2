apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: kuik-image-failover
value: 100000000
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: kuik-image-failover
  namespace: kuik-image-failover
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
  name: kuik-image-failover
  namespace: kuik-image-failover
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: kuik-image-failover
      app.kubernetes.io/component: controller
