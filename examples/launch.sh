#!/usr/bin/env bash
# launch.sh COMMAND...: runs it, passes a notice on, and exits 75 if it stopped for one.
# torchrun exits 1 whatever its workers' status was, so they leave a marker file as well.
folder=$(mktemp -d)
export CHECKPACE_STOP_MARKER=$folder/stopped

"$@" &
child=$!
# As TERM, since USR1 would kill torchrun and orphan its workers. Only once: a second signal
# makes torchrun leave without waiting for them.
trap 'trap "" TERM USR1; kill -TERM $child' TERM USR1
wait $child
status=$?
# A signal ends the wait, and not the child.
if [ $status -gt 128 ]; then
  wait $child
  status=$?
fi

[ -e "$CHECKPACE_STOP_MARKER" ] && status=75
rm -f "$CHECKPACE_STOP_MARKER"
rmdir "$folder"
exit $status
