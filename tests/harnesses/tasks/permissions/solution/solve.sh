#!/bin/bash
set -e
chgrp team /srv/shared
chmod 2770 /srv/shared
