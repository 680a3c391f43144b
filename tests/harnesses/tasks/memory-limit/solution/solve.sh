#!/bin/bash
set -e
sed -i 's/in \[\(.*\)\]\])/in (\1)])/' total.py
