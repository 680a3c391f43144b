#!/bin/bash
(
  set -ex
  [ "$(/app/fib)" = 6765 ]
)
echo $(($? == 0)) >/logs/verifier/reward.txt
