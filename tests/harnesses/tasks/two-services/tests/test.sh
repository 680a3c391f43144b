#!/bin/bash
(
  set -ex
  [ "$(cat /app/code)" = 4711 ]
  curl -sf store:8000/code
)
echo $(($? == 0)) >/logs/verifier/reward.txt
