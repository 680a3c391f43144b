#!/bin/bash
set -e
git checkout HEAD~ .env
