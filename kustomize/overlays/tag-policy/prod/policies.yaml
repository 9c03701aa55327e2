apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: kuik-tag-policy
value: 1000000
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: kuik-tag-policy
  namespace: kuik-tag-policy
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
  name: kuik-tag-policy
  namespace: kuik-tag-policy
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: kuik-tag-policy
      app.kubernetes.io/component: controller
