# Four ranks, one to a pod. Put in your own image and command. It needs the secret pgcomm-token.
apiVersion: batch/v1
kind: Job
metadata:
  name: example-sum
spec:
  completionMode: Indexed  # sets JOB_COMPLETION_INDEX, from which pgcomm takes the rank
  completions: 4
  parallelism: 4
  backoffLimit: 8
  template:
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 300  # from SIGTERM to SIGKILL: enough for your checkpoint
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: rank
          image: pgcomm
          command:
            - python
            - -c
            - |
              import asyncio, numpy, pgcomm

              async def main():
                  async with pgcomm.join() as g:
                      total = await g.all_reduce(numpy.array([g.rank]))
                      print(f"rank {g.rank} of {g.size}: the ranks sum to {total[0]}")

              asyncio.run(main())
          env:
            - name: WORLD_SIZE  # the same as completions
              value: "4"
            - name: PGCOMM_URL
              value: pgcomm://pgserver:29600
            - name: PGCOMM_JOB
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['batch.kubernetes.io/job-name']"}
            - name: PGCOMM_RUN_ID  # keeps these pods apart from those of an earlier Job of this name
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['batch.kubernetes.io/controller-uid']"}
            - name: PGCOMM_TOKEN
              valueFrom:
                secretKeyRef: {name: pgcomm-token, key: token}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
