#!/bin/bash
(
  set -ex
  [ "$(python3 /app/total.py)" = 1284505600 ]
)
echo $(($? == 0)) >/logs/verifier/reward.txt
