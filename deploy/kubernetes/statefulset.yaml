apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: paramd
spec:
  serviceName: paramd
  # As many as --peers lists. ../kubernetes-pool has a cluster that can be resized.
  replicas: 3
  # No shard is ready until all are up.
  podManagementPolicy: Parallel
  template:
    spec:
      # Long enough to write all of its memory to a slow disk.
      terminationGracePeriodSeconds: 600
      automountServiceAccountToken: false
      # They would set variables that start with PARAMD_.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: { app.kubernetes.io/name: paramd }
      containers:
        - name: paramd
          image: paramd
          args:
            - --listen=0.0.0.0:7400
            - --advertise=$(POD_NAME).paramd:7400
            - --peers=paramd-0.paramd:7400,paramd-1.paramd:7400,paramd-2.paramd:7400
            - --health=0.0.0.0:7401
            - --http=0.0.0.0:7480
            - --credentials=/etc/paramd/credentials
            - --mutual-tls
            - --data-dir=/var/lib/paramd/data
            - --log-format=json
          env:
            - name: POD_NAME
              valueFrom:
                fieldRef: { fieldPath: metadata.name }
          ports:
            - { name: grpc, containerPort: 7400 }
            - { name: health, containerPort: 7401 }
            - { name: https, containerPort: 7480 }
          # gRPC probes cannot speak TLS, so they have a port of their own.
          livenessProbe:
            grpc: { port: 7401, service: live }
            timeoutSeconds: 5
            failureThreshold: 12
          readinessProbe:
            grpc: { port: 7401 }
            periodSeconds: 2
            timeoutSeconds: 2
          # --max-memory follows the limit.
          resources:
            requests: { cpu: "2", memory: 8Gi }
            limits: { memory: 8Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: data, mountPath: /var/lib/paramd }
            # Without subPath, so that a new secret reaches the running shard.
            - { name: credentials, mountPath: /etc/paramd/credentials, readOnly: true }
      volumes:
        - name: credentials
          secret: { secretName: paramd-shard, defaultMode: 288 } # 0440
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: { storage: 80Gi }
