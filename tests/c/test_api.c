/* The C interface, as a C host uses it. `tests/c/run` builds this with AddressSanitizer. */
#define _POSIX_C_SOURCE 200809L

#include <pthread.h>
#include <sandboxer.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

static sandboxer_error *error;

static void check(int holds, const char *what, int line) {
  if (!holds) {
    const char *said = sandboxer_error_message(error);
    fprintf(stderr, "line %d: %s (%s)\n", line, what, said ? said : "no error");
    exit(1);
  }
}

static int failed_with(int returned, const char *code) {
  if (returned != -1 || !error || strcmp(sandboxer_error_code(error), code) != 0) return 0;
  sandboxer_error_free(error);
  error = NULL;
  return 1;
}

#define CHECK(holds) check(!!(holds), #holds, __LINE__)
#define OK(call) CHECK((call) == 0 && !error)
#define FAILS(call, code) CHECK(failed_with(call, code))

/* Whether the buffer holds `text`. It is freed. */
static int holds(sandboxer_buffer *buffer, const char *text) {
  int found = strstr(sandboxer_buffer_data(buffer), text) != NULL;
  sandboxer_buffer_free(buffer);
  return found;
}

static int sh(sandboxer_sandbox *sandbox, const char *script, const char *options,
              sandboxer_output_fn on_output, void *user_data, sandboxer_cancel *cancel,
              sandboxer_result **result) {
  const char *argv[] = {"sh", "-c", script};
  return sandboxer_exec(sandbox, argv, 3, options, NULL, 0, on_output, user_data, cancel, result, &error);
}

static int exit_code_of(sandboxer_sandbox *sandbox, const char *script) {
  sandboxer_result *result;
  OK(sh(sandbox, script, NULL, NULL, NULL, NULL, &result));
  int code = sandboxer_result_exit_code(result);
  sandboxer_result_free(result);
  return code;
}

static void bytes_are_exact_in_both_directions(sandboxer_sandbox *sandbox) {
  const char *argv[] = {"sh", "-c", "cat; printf %s \"$0$A\" >&2; exit 3", "\xfe"};
  sandboxer_result *result;
  size_t len;
  OK(sandboxer_exec(sandbox, argv, 4, "{\"env\": {\"A\": \"a\"}, \"timeout\": \"1m\"}", "\377\376\0ok", 5,
                    NULL, NULL, NULL, &result, &error));
  const char *out = sandboxer_result_stdout(result, &len);
  CHECK(len == 5 && memcmp(out, "\377\376\0ok", 5) == 0);
  const char *err = sandboxer_result_stderr(result, &len);
  CHECK(len == 2 && memcmp(err, "\376a", 2) == 0);
  CHECK(sandboxer_result_exit_code(result) == 3);
  CHECK(strstr(sandboxer_result_json(result), "\"stdout_base64\":\"//4Ab2s=\""));
  sandboxer_result_free(result);
}

static void a_timeout_is_a_result(sandboxer_sandbox *sandbox) {
  sandboxer_result *result;
  OK(sh(sandbox, "sleep 600", "{\"timeout\": 0.05}", NULL, NULL, NULL, &result));
  CHECK(sandboxer_result_exit_code(result) == -1);
  CHECK(strstr(sandboxer_result_json(result), "\"outcome\":\"timed_out\""));
  sandboxer_result_free(result);
}

struct tally {
  size_t bytes[3];
  pthread_t thread;
};

static int count(void *user_data, int stream, const char *data, size_t len) {
  struct tally *tally = user_data;
  CHECK(pthread_equal(tally->thread, pthread_self()) && data[len - 1] != '\0');
  tally->bytes[stream] += len;
  return 0;
}

static void output_streams_to_the_calling_thread(sandboxer_sandbox *sandbox) {
  struct tally tally = {{0, 0, 0}, pthread_self()};
  sandboxer_result *result;
  OK(sh(sandbox, "seq 2000000; echo x >&2", "{\"max_output\": 0}", count, &tally, NULL, &result));
  CHECK(tally.bytes[1] == 14888896 && tally.bytes[2] == 2);
  sandboxer_result_free(result);
}

static int write_and_refuse(void *sandbox, int stream, const char *data, size_t len) {
  OK(sandboxer_write_file(sandbox, "seen", data, len, NULL, &error));
  return stream;
}

static void a_callback_can_call_the_library_and_stop_the_command(sandboxer_sandbox *sandbox) {
  sandboxer_result *result;
  FAILS(sh(sandbox, "echo $$; exec sleep 600", NULL, write_and_refuse, sandbox, NULL, &result), "io");
  CHECK(!result && exit_code_of(sandbox, "test -s seen && ! kill -0 $(cat seen) 2>/dev/null") == 0);
}

static void nap(long milliseconds) {
  struct timespec time = {0, milliseconds * 1000000};
  nanosleep(&time, NULL);
}

static void *trigger_soon(void *cancel) {
  nap(200);
  sandboxer_cancel_trigger(cancel);
  return NULL;
}

static int dawdle(void *user_data, int stream, const char *data, size_t len) {
  (void)user_data, (void)stream, (void)data, (void)len;
  nap(20);
  return 0;
}

static void another_thread_can_cancel_even_a_flood(sandboxer_sandbox *sandbox) {
  sandboxer_cancel *cancel = sandboxer_cancel_new();
  sandboxer_result *result;
  sandboxer_sandbox *other;
  pthread_t thread;
  CHECK(pthread_create(&thread, NULL, trigger_soon, cancel) == 0);
  OK(sh(sandbox, "yes", "{\"timeout\": 60}", dawdle, NULL, cancel, &result));
  CHECK(strstr(sandboxer_result_json(result), "\"outcome\":\"cancelled\""));
  pthread_join(thread, NULL);
  FAILS(sandboxer_create(NULL, cancel, &other, &error), "cancelled");
  FAILS(sandboxer_upload(sandbox, "/etc/passwd", "x", NULL, cancel, NULL, &error), "cancelled");
  sandboxer_result_free(result);
  sandboxer_cancel_free(cancel);
}

static void files_go_in_and_out(sandboxer_sandbox *sandbox) {
  sandboxer_buffer *buffer;
  OK(sandboxer_write_file(sandbox, "d/f", "a\0b", 3, "{\"mode\": 384}", &error));
  OK(sandboxer_write_file(sandbox, "d/\xff", NULL, 0, NULL, &error));
  OK(sandboxer_download(sandbox, "d", "out", NULL, NULL, NULL, &error));
  OK(sandboxer_upload(sandbox, "out", "e", NULL, NULL, &buffer, &error));
  CHECK(holds(buffer, "\"files\":2"));
  OK(sandboxer_read_file(sandbox, "e/f", NULL, &buffer, &error));
  CHECK(sandboxer_buffer_len(buffer) == 3 && memcmp(sandboxer_buffer_data(buffer), "a\0b", 4) == 0);
  sandboxer_buffer_free(buffer);
  FAILS(sandboxer_read_file(sandbox, "e/f", "{\"max_bytes\": 2}", &buffer, &error), "too_large");
  FAILS(sandboxer_download(sandbox, "d", "cut", "{\"max_bytes\": 2}", NULL, NULL, &error), "too_large");
  OK(sandboxer_stat(sandbox, "e/f", NULL, &buffer, &error));
  CHECK(holds(buffer, "\"mode\":384"));
  OK(sandboxer_remove(sandbox, "d", "{\"recursive\": true}", &error));
  OK(sandboxer_list_dir(sandbox, ".", NULL, &buffer, &error));
  CHECK(holds(buffer, "[{\"name\":\"e\",\"kind\":\"directory\""));
}

static void the_broker_sees_a_sandbox_through_its_life(sandboxer_sandbox *sandbox) {
  const char *id = sandboxer_id(sandbox);
  sandboxer_broker *broker;
  sandboxer_sandbox *stranger;
  sandboxer_buffer *json;
  OK(sandboxer_attach(id, "{\"identity\": {\"actor\": \"other\"}}", &stranger, &error));
  CHECK(sandboxer_set_ttl(stranger, 60, NULL, &error) == -1 && sandboxer_error_hint(error));
  FAILS(-1, "identity_mismatch");
  sandboxer_sandbox_free(stranger);
  OK(sandboxer_set_ttl(sandbox, 60, NULL, &error));
  OK(sandboxer_set_network(sandbox, "{\"allow\": [\"a.invalid\"]}", &json, &error));
  CHECK(holds(json, "\"network\":\"allowlist\""));
  OK(sandboxer_set_network(sandbox, "{\"mode\": \"none\"}", NULL, &error));
  OK(sandboxer_build_reachability_report(sandbox, &json, &error));
  CHECK(holds(json, "\"mode\":\"owner-mediated\""));

  OK(sandboxer_broker_new(NULL, &broker, &error));
  OK(sandboxer_broker_list(broker, "{\"state\": \"ready\", \"project\": \"c\"}", &json, &error));
  CHECK(holds(json, id));
  OK(sandboxer_broker_audit(broker, id, NULL, &json, &error));
  CHECK(holds(json, "identity_mismatch"));
  OK(sandboxer_broker_destroy(broker, id, &error));
  OK(sandboxer_status(sandbox, &json, &error));
  CHECK(holds(json, "\"state\":\"destroyed\""));
  OK(sandboxer_broker_gc(broker, "{\"older_than\": 0, \"dry_run\": true}", &json, &error));
  CHECK(holds(json, id));
  OK(sandboxer_broker_get(broker, id, &json, &error));
  CHECK(holds(json, "\"actor\":\"agt\""));
  OK(sandboxer_broker_doctor(broker, "{\"backend\": \"namespace\"}", &json, &error));
  CHECK(holds(json, "\"backend\":\"namespace\",\"ok\":true"));
  sandboxer_broker_free(broker);
}

static void bad_input_is_an_error_object(sandboxer_sandbox *sandbox) {
  const char *bad = "invalid_request", *with_null[] = {"echo", NULL};
  const char *options[] = {"", "{", "[]", "{\"reop\": \".\"}", "{\"ttl\": true}", "{\"ttl\": -1}", "{\"repo\": \"\xff\"}"};
  sandboxer_sandbox *other = sandbox;
  sandboxer_result *result;
  sandboxer_buffer *buffer;
  for (size_t i = 0; i < sizeof options / sizeof *options; i++) {
    FAILS(sandboxer_create(options[i], NULL, &other, &error), bad);
    CHECK(!other);
  }
  FAILS(sandboxer_create(NULL, NULL, NULL, &error), bad);
  FAILS(sandboxer_attach(NULL, NULL, &other, &error), bad);
  FAILS(sandboxer_attach("\xff", NULL, &other, &error), bad);
  FAILS(sh(NULL, "true", NULL, NULL, NULL, NULL, &result), bad);
  FAILS(sandboxer_exec(sandbox, NULL, 1, NULL, NULL, 0, NULL, NULL, NULL, &result, &error), bad);
  FAILS(sandboxer_exec(sandbox, NULL, 0, NULL, NULL, 0, NULL, NULL, NULL, &result, &error), bad);
  FAILS(sandboxer_exec(sandbox, with_null, 2, NULL, NULL, 0, NULL, NULL, NULL, &result, &error), bad);
  FAILS(sandboxer_write_file(sandbox, "f", NULL, 1, NULL, &error), bad);
  FAILS(sandboxer_write_file(sandbox, "f", "x", (size_t)-1, NULL, &error), bad);
  FAILS(sandboxer_read_file(sandbox, NULL, NULL, &buffer, &error), bad);
  FAILS(sandboxer_set_ttl(sandbox, -1, NULL, &error), bad);
  FAILS(sandboxer_broker_list(NULL, NULL, &buffer, &error), bad);
  CHECK(sandboxer_destroy(NULL, NULL) == -1);
  CHECK(!sandboxer_id(NULL) && !sandboxer_error_code(NULL) && !sandboxer_result_json(NULL));
  sandboxer_sandbox_free(NULL), sandboxer_broker_free(NULL), sandboxer_result_free(NULL);
  sandboxer_buffer_free(NULL), sandboxer_cancel_free(NULL), sandboxer_error_free(NULL);
}

static void *write_a_lot(void *sandbox) {
  static char block[4 << 20];
  while (sandboxer_write_file(sandbox, "f", block, sizeof block, NULL, NULL) == 0) continue;
  return NULL;
}

/* SIGPIPE has its default action here, so one write to a dead guest would end the test. */
static void a_guest_that_dies_in_a_write_raises_no_sigpipe(sandboxer_sandbox *unused) {
  (void)unused;
  for (int round = 0; round < 20; round++) {
    sandboxer_sandbox *sandbox;
    pthread_t thread;
    OK(sandboxer_create(NULL, NULL, &sandbox, &error));
    CHECK(pthread_create(&thread, NULL, write_a_lot, sandbox) == 0);
    nap(5 + round);
    OK(sandboxer_destroy(sandbox, &error));
    pthread_join(thread, NULL);
    sandboxer_sandbox_free(sandbox);
  }
}

static void both_sides_of_a_fork_work(sandboxer_sandbox *sandbox) {
  int status;
  CHECK(exit_code_of(sandbox, "true") == 0);
  pid_t child = fork();
  if (child == 0) {
    int code = exit_code_of(sandbox, "touch child; exit 5");
    sandboxer_sandbox_free(sandbox);
    _exit(code);
  }
  CHECK(waitpid(child, &status, 0) == child && WIFEXITED(status) && WEXITSTATUS(status) == 5);
  CHECK(exit_code_of(sandbox, "test -e child") == 0);
}

static void a_host_that_ignores_sigchld_gets_the_right_exit_code(sandboxer_sandbox *unused) {
  sandboxer_sandbox *sandbox;
  (void)unused;
  signal(SIGCHLD, SIG_IGN);
  OK(sandboxer_create(NULL, NULL, &sandbox, &error));
  CHECK(exit_code_of(sandbox, "exit 7") == 7);
  OK(sandboxer_destroy(sandbox, &error));
  sandboxer_sandbox_free(sandbox);
  signal(SIGCHLD, SIG_DFL);
}

static void work_is_diffed_applied_and_undone(sandboxer_sandbox *sandbox) {
  char folder[] = "/tmp/sandboxer-c-XXXXXX", path[64];
  sandboxer_buffer *buffer;
  sandboxer_changes *changes;
  sandboxer_sandbox *forked;
  sandboxer_broker *broker;
  CHECK(mkdtemp(folder));
  snprintf(path, sizeof path, "%s/file", folder);
  OK(sandboxer_snapshot(sandbox, "{\"label\": \"start\"}", NULL, &buffer, &error));
  CHECK(holds(buffer, "\"kind\":\"filesystem\""));
  CHECK(exit_code_of(sandbox, "echo new >file") == 0);
  OK(sandboxer_fork(sandbox, NULL, NULL, &forked, &error));
  OK(sandboxer_rollback_report(sandbox, "start", NULL, NULL, &buffer, &error));
  CHECK(holds(buffer, "\"automatic\":true"));
  OK(sandboxer_rollback(sandbox, "start", NULL, NULL, &error));
  CHECK(exit_code_of(sandbox, "test -e file") == 1);
  OK(sandboxer_diff(forked, "{\"since\": \"start\"}", NULL, &changes, &error));
  OK(sandboxer_destroy(forked, &error));
  sandboxer_sandbox_free(forked);

  OK(sandboxer_changes_json(changes, &buffer, &error));
  CHECK(holds(buffer, "{\"path\":\"file\",\"kind\":\"added\"}"));
  OK(sandboxer_changes_patch(changes, &buffer, &error));
  CHECK(holds(buffer, "\n+new\n"));
  OK(sandboxer_broker_new(NULL, &broker, &error));
  OK(sandboxer_changes_apply_report(changes, folder, "{\"dry_run\": true}", &buffer, &error));
  CHECK(holds(buffer, "\"kind\":\"added\"") && access(path, F_OK) != 0);
  OK(sandboxer_changes_apply(changes, folder, NULL, &error));
  OK(sandboxer_broker_undo(broker, folder, NULL, &buffer, &error));
  CHECK(holds(buffer, "\"kind\":\"deleted\"") && access(path, F_OK) != 0);
  FILE *mine = fopen(path, "w");
  CHECK(mine && fputs("mine", mine) >= 0 && fclose(mine) == 0);
  FAILS(sandboxer_changes_apply(changes, folder, NULL, &error), "conflict");
  sandboxer_changes_free(changes);

  FAILS(sandboxer_broker_import_snapshot(broker, path, NULL, NULL, NULL, &error), "state_corrupt");
  OK(sandboxer_broker_export_snapshot(broker, "start", path, "{\"with_secrets\": true}", NULL, &error));
  OK(sandboxer_broker_export_snapshot_report(broker, "start", path, NULL, NULL, &buffer, &error));
  CHECK(holds(buffer, "\"label\":\"start\""));
  OK(sandboxer_broker_delete_snapshot(broker, "start", &error));
  OK(sandboxer_broker_import_snapshot(broker, path, "{\"label\": \"again\"}", NULL, NULL, &error));
  OK(sandboxer_broker_snapshots(broker, NULL, &buffer, &error));
  CHECK(holds(buffer, "\"label\":\"again\""));
  sandboxer_broker_free(broker);
  CHECK(unlink(path) == 0 && rmdir(folder) == 0);
}

static void an_image_is_imported_run_committed_and_deleted(sandboxer_sandbox *plain) {
  sandboxer_sandbox *sandbox;
  sandboxer_broker *broker;
  sandboxer_buffer *buffer;
  OK(sandboxer_broker_new(NULL, &broker, &error));
  CHECK(system("mkdir root && echo one >root/file && tar -cf root.tar -C root .") == 0);
  OK(sandboxer_broker_import_image(broker, "root.tar", "{\"name\": \"localhost/one\"}", NULL, &buffer, &error));
  CHECK(holds(buffer, "localhost/one:latest"));
  OK(sandboxer_create("{\"image\": \"localhost/one\", \"overrides\": {\"pull\": \"never\"}}", NULL, &sandbox, &error));
  OK(sandboxer_commit(sandbox, "localhost/two", NULL, NULL, NULL, &error));
  FAILS(sandboxer_commit(plain, "localhost/two", NULL, NULL, NULL, &error), "unsupported");
  OK(sandboxer_broker_export_image(broker, "localhost/two", "two.tar", NULL, NULL, NULL, &error));
  CHECK(system("tar -tf two.tar | grep -q manifest.json") == 0);
  OK(sandboxer_broker_delete_image(broker, "localhost/one", &error));
  FAILS(sandboxer_broker_delete_image(broker, "localhost/one", &error), "image_not_found");
  FAILS(sandboxer_broker_pull_image(broker, "localhost/No Name", NULL, NULL, NULL, &error), "invalid_request");
  OK(sandboxer_destroy(sandbox, &error));
  sandboxer_sandbox_free(sandbox);
  OK(sandboxer_broker_prune_images(broker, NULL, &buffer, &error));
  CHECK(holds(buffer, "\"names\":[]"));
  OK(sandboxer_broker_images(broker, NULL, &buffer, &error));
  CHECK(holds(buffer, "localhost/two:latest"));
  sandboxer_broker_free(broker);
}

static void an_image_is_built_and_a_group_comes_up_on_it(sandboxer_sandbox *unused) {
  sandboxer_broker *broker;
  sandboxer_group *group;
  sandboxer_sandbox *service;
  sandboxer_buffer *buffer;
  (void)unused;
  OK(sandboxer_broker_new(NULL, &broker, &error));
  CHECK(system("mkdir app && cd app && printf 'FROM scratch\\nCOPY . /app\\n' >Dockerfile && "
               "echo 'services: {a: {image: localhost/built, pull_policy: never}}' >compose.yaml") == 0);
  OK(sandboxer_broker_build_image(broker, "app", "{\"name\": \"localhost/built\"}", NULL, &buffer, &error));
  CHECK(holds(buffer, "localhost/built:latest"));
  OK(sandboxer_group_up("[\"app\"]", NULL, NULL, &group, &error));
  FAILS(sandboxer_group_service(group, "b", &service, &error), "sandbox_not_found");
  OK(sandboxer_group_service(group, "a", &service, &error));
  OK(sandboxer_read_file(service, "/app/Dockerfile", NULL, &buffer, &error));
  CHECK(holds(buffer, "FROM scratch"));
  OK(sandboxer_group_down(group, &error));
  OK(sandboxer_status(service, &buffer, &error));
  CHECK(holds(buffer, "\"state\":\"destroyed\""));
  sandboxer_sandbox_free(service);
  sandboxer_group_free(group);
  sandboxer_broker_free(broker);
}

static void a_named_sandbox_is_stopped_resumed_and_synced(sandboxer_sandbox *unused) {
  sandboxer_sandbox *created, *sandbox;
  sandboxer_broker *broker;
  sandboxer_changes *changes;
  sandboxer_buffer *buffer;
  (void)unused;
  CHECK(system("git init -qb main repo && seq 9 >repo/file") == 0);
  OK(sandboxer_create("{\"name\": \"fix\", \"repo\": \"repo\"}", NULL, &created, &error));
  OK(sandboxer_attach("fix", NULL, &sandbox, &error));
  CHECK(strcmp(sandboxer_id(sandbox), sandboxer_id(created)) == 0);
  CHECK(exit_code_of(sandbox, "sed -i s/1/one/ file; touch other; git commit -q --allow-empty -m inside") == 0);
  OK(sandboxer_stop(sandbox, NULL, &buffer, &error));
  CHECK(holds(buffer, "\"state\":\"stopped\""));
  OK(sandboxer_fetch(sandbox, NULL, NULL, NULL, &buffer, &error));
  CHECK(holds(buffer, "refs/remotes/sandboxer/fix/main"));
  FAILS(sandboxer_fetch(sandbox, "missing", NULL, NULL, NULL, &error), "file_not_found");
  OK(sandboxer_resume(sandbox, "{\"ttl\": \"1m\"}", &buffer, &error));
  CHECK(holds(buffer, "\"state\":\"ready\""));

  CHECK(system("sed -i s/9/nine/ repo/file") == 0);
  FAILS(sandboxer_sync(sandbox, NULL, NULL, NULL, &error), "conflict");
  OK(sandboxer_sync(sandbox, "{\"merge\": true}", NULL, &buffer, &error));
  CHECK(holds(buffer, "\"merged\":[\"file\"]"));
  OK(sandboxer_diff(sandbox, "{\"paths\": [\"other\"]}", NULL, &changes, &error));
  OK(sandboxer_changes_json(changes, &buffer, &error));
  CHECK(holds(buffer, "\"changes\":[{\"path\":\"other\",\"kind\":\"added\"}]"));
  sandboxer_changes_free(changes);
  OK(sandboxer_rollback_to_start(sandbox, NULL, NULL, NULL, &error));
  CHECK(exit_code_of(sandbox, "grep nine file && ! grep one file") == 0);

  OK(sandboxer_broker_new(NULL, &broker, &error));
  OK(sandboxer_broker_stop(broker, "fix", NULL, &buffer, &error));
  CHECK(holds(buffer, "\"state\":\"stopped\""));
  OK(sandboxer_broker_destroy(broker, "fix", &error));
  sandboxer_broker_free(broker);
  sandboxer_sandbox_free(sandbox);
  sandboxer_sandbox_free(created);
}

static void a_member_drives_a_terminal(sandboxer_sandbox *sandbox) {
  const char *argv[] = {"sh", "-c", "read line; stty size; exit $line"};
  sandboxer_sandbox *bob;
  sandboxer_process *process, *theirs;
  sandboxer_buffer *buffer, *keys;
  sandboxer_result *result;
  sandboxer_port_forward *forward;
  uint64_t lost = 1;
  OK(sandboxer_spawn(sandbox, argv, 3, "{\"pty\": [24, 80]}", &process, &error));
  FAILS(sandboxer_process_wait(process, "{\"timeout\": 0}", NULL, &result, &error), "wait_timeout");
  OK(sandboxer_as_member(sandbox, "bob", &bob, &error));
  FAILS(sandboxer_process_attach(bob, sandboxer_process_id(process), &theirs, &error), "not_granted");
  OK(sandboxer_grant(sandbox, "bob", NULL, NULL, &error));
  OK(sandboxer_frames_acl(sandbox, &buffer, &error));
  CHECK(holds(buffer, "\"drivers\":[\"agt\",\"bob\"]"));

  OK(sandboxer_process_attach(bob, sandboxer_process_id(process), &theirs, &error));
  OK(sandboxer_process_resize(theirs, 40, 120, &error));
  OK(sandboxer_frames_parse("{\"_sbx\":\"input\",\"b64\":\"Nwo=\"}", &buffer, &keys, &error));
  CHECK(holds(buffer, "\"kind\":\"input\""));
  OK(sandboxer_process_write(theirs, sandboxer_buffer_data(keys), sandboxer_buffer_len(keys), NULL, &error));
  sandboxer_buffer_free(keys);
  OK(sandboxer_process_wait(process, NULL, NULL, &result, &error));
  CHECK(sandboxer_result_exit_code(result) == 7);
  sandboxer_result_free(result);
  OK(sandboxer_process_read(process, NULL, NULL, &buffer, &lost, &error));
  CHECK(holds(buffer, "40 120") && lost == 0);
  OK(sandboxer_frames_next_data(theirs, 1, 30, NULL, &buffer, &error));
  CHECK(holds(buffer, "{\"_sbx\":\"data\",\"b64\":\"Nw==\"}"));

  OK(sandboxer_forward(bob, 8000, "{\"shared\": true}", &forward, &error));
  CHECK(sandboxer_port_forward_host_port(forward) > 0);
  sandboxer_port_forward_free(forward);
  OK(sandboxer_revoke(sandbox, "bob", &error));
  FAILS(sandboxer_processes(bob, &buffer, &error), "not_granted");
  sandboxer_process_free(theirs);
  sandboxer_process_free(process);
  sandboxer_sandbox_free(bob);
}

static int run(const char *name, void (*test)(sandboxer_sandbox *)) {
  sandboxer_sandbox *sandbox;
  printf("%s\n", name);
  fflush(stdout);
  alarm(120);
  OK(sandboxer_create("{\"identity\": {\"actor\": \"agt\", \"project\": \"c\"}, \"ttl\": 300}", NULL, &sandbox, &error));
  test(sandbox);
  OK(sandboxer_destroy(sandbox, &error));
  sandboxer_sandbox_free(sandbox);
  return 1;
}

#define RUN(test) run(#test, test)

int main(void) {
  int passed = 0;
  signal(SIGPIPE, SIG_DFL);
  passed += RUN(bytes_are_exact_in_both_directions);
  passed += RUN(a_timeout_is_a_result);
  passed += RUN(output_streams_to_the_calling_thread);
  passed += RUN(a_callback_can_call_the_library_and_stop_the_command);
  passed += RUN(another_thread_can_cancel_even_a_flood);
  passed += RUN(files_go_in_and_out);
  passed += RUN(work_is_diffed_applied_and_undone);
  passed += RUN(a_named_sandbox_is_stopped_resumed_and_synced);
  passed += RUN(an_image_is_imported_run_committed_and_deleted);
  passed += RUN(an_image_is_built_and_a_group_comes_up_on_it);
  passed += RUN(a_member_drives_a_terminal);
  passed += RUN(the_broker_sees_a_sandbox_through_its_life);
  passed += RUN(bad_input_is_an_error_object);
  passed += RUN(a_guest_that_dies_in_a_write_raises_no_sigpipe);
  passed += RUN(both_sides_of_a_fork_work);
  passed += RUN(a_host_that_ignores_sigchld_gets_the_right_exit_code);
  printf("C: %d passed, 0 failed\n", passed);
  return 0;
}
