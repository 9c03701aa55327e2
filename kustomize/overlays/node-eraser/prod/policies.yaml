apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: kuik-node-eraser
value: 1000000
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: kuik-node-eraser
  namespace: kuik-node-eraser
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
  name: kuik-node-eraser
  namespace: kuik-node-eraser
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: kuik-node-eraser
      app.kubernetes.io/component: controller
