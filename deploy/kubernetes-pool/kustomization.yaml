# Three shards with standbys, and their etcd. Build ../Dockerfile and ../etcd.Dockerfile, push them
# to your registry, and put their names under `images` here and in ../kubernetes. Then make two
# secrets. etcd gets an authority of its own, because it lets in every certificate that its
# authority has signed.
#
#   paramctl credentials keys --hosts '*.paramd.default.svc'
#   paramctl credentials etcd-keys --hosts etcd-0.etcd,etcd-1.etcd,etcd-2.etcd
#   kubectl create secret generic paramd-shard --from-file keys/shard
#   kubectl create secret generic paramd-etcd --from-file etcd-keys/shard
#   kubectl apply --kustomize deploy/kubernetes-pool
#
# To grow, add two replicas for each new shard, and then run `paramctl resize`.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: default
resources: [../kubernetes, etcd.yaml]
patches:
  - path: pool.yaml
images:
  - { name: etcd, newName: paramd-etcd, newTag: "3.5" }
