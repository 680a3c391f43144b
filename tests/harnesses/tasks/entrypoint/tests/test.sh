#!/bin/bash
(
  set -ex
  [ "$(cat /done/job)" = HELLO ]
)
echo $(($? == 0)) >/logs/verifier/reward.txt
