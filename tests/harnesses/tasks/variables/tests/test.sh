#!/bin/bash
(
  set -ex
  [ "$(cat /job/token) $FROM_IMAGE $ONLY_GRADER $PWD" = 'made $up yes 1 /job' ]
)
echo $(($? == 0)) >/logs/verifier/reward.txt
