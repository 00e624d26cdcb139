# Leave this out if you have an etcd. Keep it off preemptible machines.
apiVersion: v1
kind: Service
metadata:
  name: etcd
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: { app.kubernetes.io/name: etcd }
  ports:
    - { name: clients, port: 2379 }
    - { name: peers, port: 2380 }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: etcd
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app.kubernetes.io/name: etcd }
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: etcd
spec:
  serviceName: etcd
  replicas: 3
  podManagementPolicy: Parallel
  selector:
    matchLabels: { app.kubernetes.io/name: etcd }
  template:
    metadata:
      labels: { app.kubernetes.io/name: etcd }
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext: { runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001 }
      # A takeover needs etcd, so no machine may take both a shard and a member of etcd with it.
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: { app.kubernetes.io/name: paramd }
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: { app.kubernetes.io/name: etcd }
      containers:
        - name: etcd
          image: etcd
          command: [etcd]
          args:
            - --name=$(POD_NAME)
            - --data-dir=/var/lib/paramd/etcd
            - --listen-client-urls=https://0.0.0.0:2379
            - --advertise-client-urls=https://$(POD_NAME).etcd:2379
            - --listen-peer-urls=https://0.0.0.0:2380
            - --initial-advertise-peer-urls=https://$(POD_NAME).etcd:2380
            - --initial-cluster=etcd-0=https://etcd-0.etcd:2380,etcd-1=https://etcd-1.etcd:2380,etcd-2=https://etcd-2.etcd:2380
            - --auto-compaction-retention=1
            - --client-cert-auth
            - --cert-file=/etc/paramd/etcd/tls.crt
            - --key-file=/etc/paramd/etcd/tls.key
            - --trusted-ca-file=/etc/paramd/etcd/ca.crt
            - --peer-client-cert-auth
            - --peer-cert-file=/etc/paramd/etcd/tls.crt
            - --peer-key-file=/etc/paramd/etcd/tls.key
            - --peer-trusted-ca-file=/etc/paramd/etcd/ca.crt
          env:
            - name: POD_NAME
              valueFrom:
                fieldRef: { fieldPath: metadata.name }
          readinessProbe:
            tcpSocket: { port: 2379 }
          volumeMounts:
            - { name: data, mountPath: /var/lib/paramd }
            - { name: credentials, mountPath: /etc/paramd/etcd, readOnly: true }
      volumes:
        - name: credentials
          secret: { secretName: paramd-etcd, defaultMode: 288 } # 0440
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: { storage: 4Gi }
