FROM python:3.13
WORKDIR /app
RUN seq 100 >numbers
