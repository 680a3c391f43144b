#!/bin/bash
(
  set -ex
  [ "$(cat answer) $(stat -c %U answer) $(whoami)" = '42 agent root' ]
)
echo $(($? == 0)) >/logs/verifier/reward.txt
