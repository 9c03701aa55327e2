apiVersion: apps/v1
kind: Deployment
metadata:
  name: kuik-image-cache
  namespace: kuik-image-cache
spec:
  template:
    spec:
      priorityClassName: kuik-image-cache
