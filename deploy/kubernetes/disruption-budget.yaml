apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: paramd
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app.kubernetes.io/name: paramd }
