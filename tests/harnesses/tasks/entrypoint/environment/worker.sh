#!/bin/sh
while sleep 0.1; do
  for job in $(ls /queue); do
    tr a-z A-Z <"/queue/$job" >"/done/$job" && rm "/queue/$job"
  done
done &
exec "$@"
