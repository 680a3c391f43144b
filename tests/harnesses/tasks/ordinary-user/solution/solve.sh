#!/bin/bash
set -e
install -m 600 /srv/notes ~/notes
