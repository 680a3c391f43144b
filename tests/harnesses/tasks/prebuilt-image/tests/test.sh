#!/bin/bash
(
  set -ex
  [ "$(cat data.txt)" = $'a\nb' ]
)
echo $(($? == 0)) >/logs/verifier/reward.txt
