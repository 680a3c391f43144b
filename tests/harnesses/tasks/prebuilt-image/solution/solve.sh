#!/bin/bash
set -e
sort -o data.txt data.txt
