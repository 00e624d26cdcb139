# Three shards. They need a secret first:
#
#   paramctl credentials keys --hosts paramd-0.paramd,paramd-1.paramd,paramd-2.paramd
#   kubectl create secret generic paramd-shard --from-file keys/shard
#   kubectl apply --kustomize deploy/kubernetes
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [service.yaml, statefulset.yaml, disruption-budget.yaml]
labels:
  - pairs: { app.kubernetes.io/name: paramd }
    includeSelectors: true
images:
  - { name: paramd, newTag: 0.1.0 }
