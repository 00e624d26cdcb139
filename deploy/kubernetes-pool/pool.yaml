apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: paramd
spec:
  replicas: 6
  template:
    spec:
      containers:
        - name: paramd
          args:
            - --listen=0.0.0.0:7400
            - --advertise=$(POD_NAME).paramd.default.svc:7400
            - --etcd=etcd-0.etcd:2379,etcd-1.etcd:2379,etcd-2.etcd:2379
            - --etcd-credentials=/etc/paramd/etcd
            - --shards=3
            - --machine=$(NODE_NAME)
            - --health=0.0.0.0:7401
            - --http=0.0.0.0:7480
            - --credentials=/etc/paramd/credentials
            - --mutual-tls
            - --data-dir=/var/lib/paramd/data
            - --log-format=json
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef: { fieldPath: spec.nodeName }
          volumeMounts:
            - { name: etcd, mountPath: /etc/paramd/etcd, readOnly: true }
      volumes:
        - name: etcd
          secret: { secretName: paramd-etcd, defaultMode: 288 } # 0440
