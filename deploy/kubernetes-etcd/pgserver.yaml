# An active daemon and a standby, on an etcd that you run. It needs the secret pgserver-tokens: see docs/standby.md.
# Clients get PGCOMM_URL=pgserver-0.pgserver,pgserver-1.pgserver
apiVersion: v1
kind: Service
metadata:
  name: pgserver
spec:
  clusterIP: None
  publishNotReadyAddresses: true  # a new pod can become active before its first probe
  selector:
    app.kubernetes.io/name: pgserver
  ports:
    - name: pgcomm
      port: 29600
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: pgserver
spec:
  serviceName: pgserver
  replicas: 2
  podManagementPolicy: Parallel
  minReadySeconds: 30  # for its name to reach clients, before an upgrade stops the other
  selector:
    matchLabels:
      app.kubernetes.io/name: pgserver
  template:
    metadata:
      labels:
        app.kubernetes.io/name: pgserver
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false  # or a service named pgserver could add PGSERVER_* variables
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels:
                  app.kubernetes.io/name: pgserver
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: pgserver
          image: pgcomm
          command: [pgserver]
          env:
            - name: PGSERVER_LISTEN
              value: 0.0.0.0:29600
            - name: PGSERVER_STATE  # the image sets it
              value: ""
            - name: PGSERVER_ETCD  # your members. Start them with --auto-compaction-retention
              value: http://etcd-0.etcd:2379,http://etcd-1.etcd:2379,http://etcd-2.etcd:2379
            - name: PGSERVER_TOKEN_FILE
              value: /etc/pgserver/tokens
            - name: PGSERVER_LOG_FORMAT
              value: json
          ports:
            - name: pgcomm
              containerPort: 29600
          readinessProbe:  # not /readyz: an upgrade would wait for ever for the standby to be ready
            httpGet: {path: /healthz, port: pgcomm}
            timeoutSeconds: 10
          livenessProbe:
            httpGet: {path: /healthz, port: pgcomm}
            timeoutSeconds: 10
            failureThreshold: 6
          resources:
            requests: {cpu: "1", memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: tokens, mountPath: /etc/pgserver, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: tokens
          secret: {secretName: pgserver-tokens, defaultMode: 0440}
        - name: tmp
          emptyDir: {}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: pgserver
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: pgserver
