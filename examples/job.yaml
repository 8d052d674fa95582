# A Job that is relaunched after every notice, without using up its retries. Kubernetes 1.31 or
# later. Set the image and the volume claim to your own.
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  backoffLimit: 3
  # The old pod must finish its save before the new one takes over the checkpoints.
  podReplacementPolicy: Failed
  podFailurePolicy:
    rules:
      - action: Ignore
        onExitCodes: {containerName: train, operator: In, values: [75]}
      - action: Ignore
        onPodConditions: [{type: DisruptionTarget}]
  template:
    spec:
      restartPolicy: Never
      # Two steps and a durable save must fit in this, and in torchrun's timeout below.
      terminationGracePeriodSeconds: 120
      containers:
        - name: train
          image: your-training-image
          # Only the first process gets SIGTERM, and launch.sh passes it on.
          command:
            - examples/launch.sh
            - torchrun
            - --standalone
            - --nproc-per-node=2
            - --shutdown-timeout=110
            - examples/fsdp2.py
            - /runs/fsdp2
          env:
            - name: CHECKPACE_JOB_ID
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
          volumeMounts: [{name: runs, mountPath: /runs}]
      volumes:
        - name: runs
          persistentVolumeClaim: {claimName: runs}
