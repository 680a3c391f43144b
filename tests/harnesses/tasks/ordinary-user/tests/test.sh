#!/bin/bash
(
  set -ex
  [ "$(stat -c '%U %a' notes) $(whoami) $HOME" = 'dev 600 dev /home/dev' ]
  [ ! -w /etc/passwd ]
)
echo $(($? == 0)) >/logs/verifier/reward.txt
