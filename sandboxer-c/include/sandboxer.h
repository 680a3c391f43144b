/*
 * libsandboxer: stateful, isolated places for AI agents to run commands.
 *
 * Errors. A function that can fail returns 0 for success and -1 for failure. On failure its results
 * are set to NULL and, unless `error` is NULL, `*error` is a new error object; on success `*error`
 * is NULL. A NULL where a value is needed, bad UTF-8 and bad JSON are errors like any other.
 *
 * Ownership. What comes back through a pointer to a pointer is yours: release it once, with the
 * `_free` of its type, which takes NULL too. What a function returns as a `const` pointer belongs to
 * the object that it came from, and lives as long. No argument is kept after a call returns.
 *
 * Text and options. Strings end with a NUL. Arguments and paths are any bytes; ids and JSON are
 * UTF-8. `options` is a JSON object, or NULL for none. A duration in it is seconds or text such as
 * "90s", and a size is bytes or text such as "1MiB". An unknown key is an error.
 *
 * Threads. Calls block. Any object may be used from many threads at once, but not while it is being
 * freed. The library starts a few threads of its own on first use, installs no signal handler,
 * raises no SIGPIPE, and leaves no child to be reaped. After a fork, both processes can go on using
 * their handles.
 *
 * This file is generated from the Rust source by cbindgen.
 */

#ifndef SANDBOXER_H
#define SANDBOXER_H

#include <stddef.h>
#include <stdint.h>

/**
 * The operator's view of a state directory. It needs no identity. A `sandbox_id` may also be a name
 * that only one project has.
 */
typedef struct sandboxer_broker sandboxer_broker;

/**
 * Bytes, or a record as JSON. A NUL follows them, so JSON can be used as a string.
 */
typedef struct sandboxer_buffer sandboxer_buffer;

/**
 * A switch with which one thread cancels the calls of others that were given it.
 */
typedef struct sandboxer_cancel sandboxer_cancel;

/**
 * The changes to a workspace as of one moment. They stay whole when the sandbox is gone.
 */
typedef struct sandboxer_changes sandboxer_changes;

/**
 * Why a call failed.
 */
typedef struct sandboxer_error sandboxer_error;

/**
 * A handle on the services of a compose file. Freeing it stops nothing.
 */
typedef struct sandboxer_group sandboxer_group;

/**
 * A port on the host's 127.0.0.1 that leads to one inside.
 */
typedef struct sandboxer_port_forward sandboxer_port_forward;

/**
 * A handle on a background process, with its own place in the output.
 */
typedef struct sandboxer_process sandboxer_process;

/**
 * The end of a command that started.
 */
typedef struct sandboxer_result sandboxer_result;

/**
 * A handle on a sandbox, with the identity that its requests give.
 */
typedef struct sandboxer_sandbox sandboxer_sandbox;

/**
 * Takes output as it comes, on the thread that called `sandboxer_exec`. `stream` is 1 for stdout
 * and 2 for stderr; `data` lasts until it returns. Returning anything but 0 kills the command,
 * and fails the call with "io".
 *
 * It may call the library. It must not throw, `longjmp` or fork.
 */
typedef int (*sandboxer_output_fn)(void *user_data, int stream, const char *data, size_t len);

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

/**
 * The library's version, such as "0.1.0".
 */
const char *sandboxer_version(void);

/**
 * Gives a broker. Options: "state_dir".
 */
int sandboxer_broker_new(const char *options, sandboxer_broker **broker, sandboxer_error **error);

/**
 * Gives the status of each sandbox, oldest first, as a JSON list. Options: "state", "project".
 */
int sandboxer_broker_list(const sandboxer_broker *broker,
                          const char *options,
                          sandboxer_buffer **statuses,
                          sandboxer_error **error);

/**
 * Gives one sandbox's status, as JSON.
 */
int sandboxer_broker_get(const sandboxer_broker *broker,
                         const char *sandbox_id,
                         sandboxer_buffer **status,
                         sandboxer_error **error);

/**
 * Ends every process of a sandbox and keeps its files. It has no options. `status` may be NULL.
 */
int sandboxer_broker_stop(const sandboxer_broker *broker,
                          const char *sandbox_id,
                          const char *options,
                          sandboxer_buffer **status,
                          sandboxer_error **error);

/**
 * Kills what runs in a sandbox and removes its files.
 */
int sandboxer_broker_destroy(const sandboxer_broker *broker,
                             const char *sandbox_id,
                             sandboxer_error **error);

/**
 * Gives every request that was made of a sandbox, as a JSON list. Options: "tail", for the last so many;
 * "since", a time or how long ago.
 */
int sandboxer_broker_audit(const sandboxer_broker *broker,
                           const char *sandbox_id,
                           const char *options,
                           sandboxer_buffer **entries,
                           sandboxer_error **error);

/**
 * Tries each backend for real, and gives a JSON list with "backend", "ok" and any "error".
 * Options: "backend", to try only that one.
 */
int sandboxer_broker_doctor(const sandboxer_broker *broker,
                            const char *options,
                            sandboxer_buffer **diagnoses,
                            sandboxer_error **error);

/**
 * Removes the sandboxes that ended long ago, and what crashes left; but not those whose changes were
 * never applied, pulled or snapshotted. Options: "older_than", "dry_run", "all". `report` may be NULL; it
 * is JSON, with "removed", "spared", "failed" and "unchecked".
 */
int sandboxer_broker_gc(const sandboxer_broker *broker,
                        const char *options,
                        sandboxer_buffer **report,
                        sandboxer_error **error);

void sandboxer_broker_free(sandboxer_broker *broker);

/**
 * Its bytes. NULL if `buffer` is.
 */
const char *sandboxer_buffer_data(const sandboxer_buffer *buffer);

/**
 * How many there are, without the NUL.
 */
size_t sandboxer_buffer_len(const sandboxer_buffer *buffer);

void sandboxer_buffer_free(sandboxer_buffer *buffer);

/**
 * A switch that has not been triggered.
 */
sandboxer_cancel *sandboxer_cancel_new(void);

/**
 * Cancels the calls that have it, now and from now on. A call that changes something fails with
 * "cancelled" only if nothing has changed. It is not for use in a signal handler.
 */
void sandboxer_cancel_trigger(const sandboxer_cancel *cancel);

void sandboxer_cancel_free(sandboxer_cancel *cancel);

/**
 * Gives what has changed in the workspace through every fork and snapshot, also after the expiry.
 * Options: "since", a snapshot to compare with instead; "ignored"; "paths", a list of the only files
 * and folders to look at. `cancel` may be NULL.
 */
int sandboxer_diff(const sandboxer_sandbox *sandbox,
                   const char *options,
                   const sandboxer_cancel *cancel,
                   sandboxer_changes **changes,
                   sandboxer_error **error);

/**
 * Gives JSON with "changes" (each with "path" and "kind"), "branches", "omitted" and "reverted".
 */
int sandboxer_changes_json(const sandboxer_changes *changes,
                           sandboxer_buffer **json,
                           sandboxer_error **error);

/**
 * Gives the patch, which `git apply` takes.
 */
int sandboxer_changes_patch(const sandboxer_changes *changes,
                            sandboxer_buffer **patch,
                            sandboxer_error **error);

/**
 * Makes a folder of the host match the sandbox, wholly or not at all, and brings its branches:
 * "conflict" if the host has its own changes to one of those paths. `folder` may be NULL, for
 * the repo that the sandbox was created on. Options: "dry_run"; "merge", with which only
 * overlapping lines are a conflict.
 */
int sandboxer_changes_apply(const sandboxer_changes *changes,
                            const char *folder,
                            const char *options,
                            sandboxer_error **error);

/**
 * `sandboxer_changes_apply` with a report: JSON with "folder", "changes", "merged", "refs" and
 * "omitted". `report` may be NULL.
 */
int sandboxer_changes_apply_report(const sandboxer_changes *changes,
                                   const char *folder,
                                   const char *options,
                                   sandboxer_buffer **report,
                                   sandboxer_error **error);

/**
 * Brings the sandbox's branches to `refs/remotes/sandboxer/NAME/` of a clone, and no file. `folder`
 * may be NULL, for the repo that the sandbox was created on. It has no options. `cancel` and
 * `report` may be NULL; that is as the report of an apply.
 */
int sandboxer_fetch(const sandboxer_sandbox *sandbox,
                    const char *folder,
                    const char *options,
                    const sandboxer_cancel *cancel,
                    sandboxer_buffer **report,
                    sandboxer_error **error);

/**
 * Brings the source repo's edits and commits into the sandbox, wholly or not at all: "conflict" if
 * the sandbox has changed one of those files too. Options: "merge", with which only overlapping
 * lines are a conflict. `cancel` and `report` may be NULL; that is JSON, with "changes", "merged",
 * "refs", "omitted" and "withheld".
 */
int sandboxer_sync(const sandboxer_sandbox *sandbox,
                   const char *options,
                   const sandboxer_cancel *cancel,
                   sandboxer_buffer **report,
                   sandboxer_error **error);

/**
 * Puts back what the last apply or pull in `folder` replaced or deleted, and removes what it added. It
 * has no options. `report` may be NULL; it is as that of an apply, with "kept".
 */
int sandboxer_broker_undo(const sandboxer_broker *broker,
                          const char *folder,
                          const char *options,
                          sandboxer_buffer **report,
                          sandboxer_error **error);

void sandboxer_changes_free(sandboxer_changes *changes);

/**
 * A stable word for a program to branch on, such as "expired". NULL if `error` is.
 */
const char *sandboxer_error_code(const sandboxer_error *error);

/**
 * A sentence that names the cause. NULL if `error` is.
 */
const char *sandboxer_error_message(const sandboxer_error *error);

/**
 * The fix, or NULL if none is known.
 */
const char *sandboxer_error_hint(const sandboxer_error *error);

void sandboxer_error_free(sandboxer_error *error);

/**
 * Runs a program with exactly the `argc` arguments of `argv`, and waits until it exits.
 *
 * A non-zero exit, a timeout and a cancel are results, not errors. Its stdin is `stdin_data`, or
 * /dev/null if that is NULL. `on_output` and `cancel` may be NULL.
 *
 * Options: "cwd", "env" (an object), "timeout", "max_output", "merge_stderr", "user",
 * "credential_routes" (a list).
 */
int sandboxer_exec(const sandboxer_sandbox *sandbox,
                   const char *const *argv,
                   size_t argc,
                   const char *options,
                   const void *stdin_data,
                   size_t stdin_len,
                   sandboxer_output_fn on_output,
                   void *user_data,
                   const sandboxer_cancel *cancel,
                   sandboxer_result **result,
                   sandboxer_error **error);

/**
 * The whole result as JSON, with its "outcome", "signal", "truncated", "duration" and any
 * "limits_reached". NULL if `result` is.
 */
const char *sandboxer_result_json(const sandboxer_result *result);

/**
 * The command's exit code, or -1 if it did not exit by itself.
 */
int sandboxer_result_exit_code(const sandboxer_result *result);

/**
 * The `*len` bytes that were kept of stdout, with a line that marks any cut. No NUL follows them.
 */
const char *sandboxer_result_stdout(const sandboxer_result *result, size_t *len);

/**
 * The `*len` bytes that were kept of stderr, with a line that marks any cut. No NUL follows them.
 */
const char *sandboxer_result_stderr(const sandboxer_result *result, size_t *len);

void sandboxer_result_free(sandboxer_result *result);

/**
 * Gives a file's contents. Options: "offset", "length", "max_bytes", "user".
 *
 * Inside, a relative path starts at the working directory, and an absolute one is the sandbox's own.
 */
int sandboxer_read_file(const sandboxer_sandbox *sandbox,
                        const char *path,
                        const char *options,
                        sandboxer_buffer **contents,
                        sandboxer_error **error);

/**
 * Writes a whole file, or nothing, and makes its parents. Options: "mode" (a number), "user".
 */
int sandboxer_write_file(const sandboxer_sandbox *sandbox,
                         const char *path,
                         const void *data,
                         size_t len,
                         const char *options,
                         sandboxer_error **error);

/**
 * Removes a file, a link or a folder. Options: "recursive".
 */
int sandboxer_remove(const sandboxer_sandbox *sandbox,
                     const char *path,
                     const char *options,
                     sandboxer_error **error);

/**
 * Gives the entries of a folder, as a JSON list of what `sandboxer_stat` gives. It has no options.
 */
int sandboxer_list_dir(const sandboxer_sandbox *sandbox,
                       const char *path,
                       const char *options,
                       sandboxer_buffer **entries,
                       sandboxer_error **error);

/**
 * Gives the "name", "kind", "size", "mode" and "modified_at" of what is at a path, as JSON.
 * It has no options.
 */
int sandboxer_stat(const sandboxer_sandbox *sandbox,
                   const char *path,
                   const char *options,
                   sandboxer_buffer **entry,
                   sandboxer_error **error);

/**
 * Copies a file or a tree of the host to exactly `path` inside. Options: "user". `cancel` and
 * `report` may be NULL; the report is JSON, with "files", "bytes", "omitted" and "withheld".
 */
int sandboxer_upload(const sandboxer_sandbox *sandbox,
                     const char *host_path,
                     const char *path,
                     const char *options,
                     const sandboxer_cancel *cancel,
                     sandboxer_buffer **report,
                     sandboxer_error **error);

/**
 * Copies a file or a tree from inside to exactly `host_path`, also after the expiry. A tree that
 * would replace the host's own changes is a "conflict". Options: "overwrite", "max_bytes", "user".
 * `cancel` and `report` are as for `sandboxer_upload`.
 */
int sandboxer_download(const sandboxer_sandbox *sandbox,
                       const char *path,
                       const char *host_path,
                       const char *options,
                       const sandboxer_cancel *cancel,
                       sandboxer_buffer **report,
                       sandboxer_error **error);

/**
 * Shows a port of the sandbox's loopback on the host's, until `forward` is freed or the sandbox ends.
 * Options: "host_port", by default a free one; "shared", to let other users of the host connect.
 */
int sandboxer_forward(const sandboxer_sandbox *sandbox,
                      uint16_t port,
                      const char *options,
                      sandboxer_port_forward **forward,
                      sandboxer_error **error);

/**
 * The port on the host. 0 if `forward` is NULL.
 */
uint16_t sandboxer_port_forward_host_port(const sandboxer_port_forward *forward);

/**
 * Stops listening, and cuts its connections.
 */
void sandboxer_port_forward_free(sandboxer_port_forward *forward);

/**
 * Gives the "status" frame of a sandbox whose terminal has this size.
 */
int sandboxer_frames_status(const sandboxer_sandbox *sandbox,
                            uint16_t rows,
                            uint16_t cols,
                            sandboxer_buffer **frame,
                            sandboxer_error **error);

/**
 * Gives the "acl" frame.
 */
int sandboxer_frames_acl(const sandboxer_sandbox *sandbox,
                         sandboxer_buffer **frame,
                         sandboxer_error **error);

/**
 * Gives a "data" frame, of up to 64 KiB.
 */
int sandboxer_frames_data(const void *data,
                          size_t len,
                          sandboxer_buffer **frame,
                          sandboxer_error **error);

/**
 * Gives an "input" frame, of up to 64 KiB.
 */
int sandboxer_frames_input(const void *data,
                           size_t len,
                           sandboxer_buffer **frame,
                           sandboxer_error **error);

/**
 * Gives a "resize" frame.
 */
int sandboxer_frames_resize(uint16_t rows,
                            uint16_t cols,
                            sandboxer_buffer **frame,
                            sandboxer_error **error);

/**
 * Gives the next "data" frame of a process's stdout: of at most `max_bytes`, and no sooner than
 * `max_rate` frames a second allow. It is empty at the end. `cancel` may be NULL.
 */
int sandboxer_frames_next_data(const sandboxer_process *process,
                               size_t max_bytes,
                               double max_rate,
                               const sandboxer_cancel *cancel,
                               sandboxer_buffer **frame,
                               sandboxer_error **error);

/**
 * Reads a frame that has come in. `fields` is JSON: an object with a "kind" and the frame's fields, or
 * `null` for text that is no frame. `data` may be NULL; it gets the bytes that the frame carries.
 */
int sandboxer_frames_parse(const char *frame,
                           sandboxer_buffer **fields,
                           sandboxer_buffer **data,
                           sandboxer_error **error);

/**
 * Brings up a group, whole or not at all. `files` is a JSON list of the paths of compose files, which are merged.
 * `cancel` may be NULL.
 *
 * Options: "name", "project_dir", "env" (values for the files' variables), "profile", "overrides", "ttl",
 * "identity", "detach", "state_dir".
 */
int sandboxer_group_up(const char *files,
                       const char *options,
                       const sandboxer_cancel *cancel,
                       sandboxer_group **group,
                       sandboxer_error **error);

/**
 * Gives a handle on an existing group, by its id or by its name in the identity's project.
 * Options: "identity", "state_dir".
 */
int sandboxer_group_attach(const char *group_id,
                           const char *options,
                           sandboxer_group **group,
                           sandboxer_error **error);

/**
 * Gives a new handle on the sandbox of one service.
 */
int sandboxer_group_service(const sandboxer_group *group,
                            const char *name,
                            sandboxer_sandbox **sandbox,
                            sandboxer_error **error);

/**
 * Gives the group's status, as JSON: "group_id", "name", "services" and "warnings".
 */
int sandboxer_group_status(const sandboxer_group *group,
                           sandboxer_buffer **status,
                           sandboxer_error **error);

/**
 * Destroys every service, and the group's volumes. It can be repeated.
 */
int sandboxer_group_down(const sandboxer_group *group, sandboxer_error **error);

void sandboxer_group_free(sandboxer_group *group);

/**
 * Gives every image that the namespace backend has, oldest first, as a JSON list. Each has "digest",
 * "names", "size", "added_at" and "omits". It has no options.
 */
int sandboxer_broker_images(const sandboxer_broker *broker,
                            const char *options,
                            sandboxer_buffer **images,
                            sandboxer_error **error);

/**
 * Fetches an image from its registry. Options: "max_bytes". `cancel` and `image` may be NULL.
 */
int sandboxer_broker_pull_image(const sandboxer_broker *broker,
                                const char *name,
                                const char *options,
                                const sandboxer_cancel *cancel,
                                sandboxer_buffer **image,
                                sandboxer_error **error);

/**
 * Builds the image of the Dockerfile in the folder `context`. Options: "dockerfile", "target", "args", "name",
 * "network", "no_cache", "with_secrets". `cancel` and `image` may be NULL.
 */
int sandboxer_broker_build_image(const sandboxer_broker *broker,
                                 const char *context,
                                 const char *options,
                                 const sandboxer_cancel *cancel,
                                 sandboxer_buffer **image,
                                 sandboxer_error **error);

/**
 * Adds the image in an OCI layout or its tar, a file from `docker save`, or the tar of a root filesystem.
 * Options: "name", "max_bytes". `cancel` and `image` may be NULL.
 */
int sandboxer_broker_import_image(const sandboxer_broker *broker,
                                  const char *path,
                                  const char *options,
                                  const sandboxer_cancel *cancel,
                                  sandboxer_buffer **image,
                                  sandboxer_error **error);

/**
 * Writes an image to a file that `docker load` takes, whole or not at all. The image's "withheld" names the
 * committed credentials that were left out. Options: "with_secrets". `cancel` and `image` may be NULL.
 */
int sandboxer_broker_export_image(const sandboxer_broker *broker,
                                  const char *name,
                                  const char *path,
                                  const char *options,
                                  const sandboxer_cancel *cancel,
                                  sandboxer_buffer **image,
                                  sandboxer_error **error);

/**
 * Deletes an image by name or digest. Sandboxes and snapshots that rest on it are not affected.
 */
int sandboxer_broker_delete_image(const sandboxer_broker *broker,
                                  const char *name,
                                  sandboxer_error **error);

/**
 * Removes the images that have no name and that nothing rests on. Options: "dry_run". `images` may be NULL;
 * it is a JSON list of those.
 */
int sandboxer_broker_prune_images(const sandboxer_broker *broker,
                                  const char *options,
                                  sandboxer_buffer **images,
                                  sandboxer_error **error);

/**
 * Saves the whole filesystem of a sandbox that runs an image on namespace, as an image with this name. It has
 * no options. `cancel` and `image` may be NULL.
 */
int sandboxer_commit(const sandboxer_sandbox *sandbox,
                     const char *name,
                     const char *options,
                     const sandboxer_cancel *cancel,
                     sandboxer_buffer **image,
                     sandboxer_error **error);

/**
 * Makes a member a driver. Options: "sudo". `granted` may be NULL; it is JSON, with "name", "sudo" and
 * "user".
 */
int sandboxer_grant(const sandboxer_sandbox *sandbox,
                    const char *member,
                    const char *options,
                    sandboxer_buffer **granted,
                    sandboxer_error **error);

/**
 * Takes a grant back, and ends what that member started.
 */
int sandboxer_revoke(const sandboxer_sandbox *sandbox, const char *member, sandboxer_error **error);

/**
 * Gives the drivers, as a JSON list. The owner is not among them.
 */
int sandboxer_members(const sandboxer_sandbox *sandbox,
                      sandboxer_buffer **members,
                      sandboxer_error **error);

/**
 * Gives a handle whose requests are that member's, and are "not_granted" unless they are a driver.
 */
int sandboxer_as_member(const sandboxer_sandbox *sandbox,
                        const char *member,
                        sandboxer_sandbox **theirs,
                        sandboxer_error **error);

/**
 * Starts a program in the background, where it goes on with no caller.
 *
 * Options: "cwd", "env", "timeout" (by default none), "merge_stderr", "user", "credential_routes",
 * and "pty", a list of rows and columns, for a terminal.
 */
int sandboxer_spawn(const sandboxer_sandbox *sandbox,
                    const char *const *argv,
                    size_t argc,
                    const char *options,
                    sandboxer_process **process,
                    sandboxer_error **error);

/**
 * Gives the background processes as a JSON list, each with "process_id", "argv", "pid", "member",
 * "pty" and "running".
 */
int sandboxer_processes(const sandboxer_sandbox *sandbox,
                        sandboxer_buffer **processes,
                        sandboxer_error **error);

/**
 * Gives a new handle on a background process, which reads from the oldest output that is kept.
 */
int sandboxer_process_attach(const sandboxer_sandbox *sandbox,
                             const char *process_id,
                             sandboxer_process **process,
                             sandboxer_error **error);

/**
 * The process's id. NULL if `process` is.
 */
const char *sandboxer_process_id(const sandboxer_process *process);

/**
 * Writes to the process's stdin or terminal, and waits while that is full. `cancel` may be NULL.
 */
int sandboxer_process_write(const sandboxer_process *process,
                            const void *data,
                            size_t len,
                            const sandboxer_cancel *cancel,
                            sandboxer_error **error);

/**
 * Closes the process's stdin. On a terminal, this types the end-of-file key.
 */
int sandboxer_process_close_stdin(const sandboxer_process *process, sandboxer_error **error);

/**
 * Changes the size of the process's terminal.
 */
int sandboxer_process_resize(const sandboxer_process *process,
                             uint16_t rows,
                             uint16_t cols,
                             sandboxer_error **error);

/**
 * Signal 9 kills the process with all that it started. Any other goes to its process group.
 */
int sandboxer_process_kill(const sandboxer_process *process, int signal, sandboxer_error **error);

/**
 * Gives this handle's next output, which is empty at the end. Options: "stream" ("stdout" or
 * "stderr"), and "timeout", after which it fails with "wait_timeout". `cancel` and `lost` may be
 * NULL; `*lost` is how many bytes before these are no longer kept.
 */
int sandboxer_process_read(const sandboxer_process *process,
                           const char *options,
                           const sandboxer_cancel *cancel,
                           sandboxer_buffer **data,
                           uint64_t *lost,
                           sandboxer_error **error);

/**
 * Waits for the process's result. Options: "timeout", after which it fails with "wait_timeout"
 * and kills nothing; 0 only polls. `cancel` may be NULL.
 */
int sandboxer_process_wait(const sandboxer_process *process,
                           const char *options,
                           const sandboxer_cancel *cancel,
                           sandboxer_result **result,
                           sandboxer_error **error);

/**
 * Frees the handle, and stops nothing.
 */
void sandboxer_process_free(sandboxer_process *process);

/**
 * Creates a sandbox. `cancel` may be NULL; a create that it cancels is undone, and is "cancelled".
 *
 * Options: "name", "profile", "repo", "snapshot", "backend", "image", "build", "ttl", "overrides" (keys of
 * a profile), "identity" (with "actor", "project", "session_id", "run_id"), "detach",
 * "allow_unisolated", "state_dir".
 */
int sandboxer_create(const char *options,
                     const sandboxer_cancel *cancel,
                     sandboxer_sandbox **sandbox,
                     sandboxer_error **error);

/**
 * Gives a handle on an existing sandbox, by its id or by its name in the identity's project.
 * Options: "identity", "state_dir".
 */
int sandboxer_attach(const char *sandbox_id,
                     const char *options,
                     sandboxer_sandbox **sandbox,
                     sandboxer_error **error);

/**
 * The sandbox's id. NULL if `sandbox` is.
 */
const char *sandboxer_id(const sandboxer_sandbox *sandbox);

/**
 * Gives the sandbox's status, as JSON.
 */
int sandboxer_status(const sandboxer_sandbox *sandbox,
                     sandboxer_buffer **status,
                     sandboxer_error **error);

/**
 * Gives the part of the sandbox's status that says how to reach it, as JSON.
 */
int sandboxer_build_reachability_report(const sandboxer_sandbox *sandbox,
                                        sandboxer_buffer **report,
                                        sandboxer_error **error);

/**
 * Moves the sandbox's expiry to `seconds` from now. `status` may be NULL.
 */
int sandboxer_set_ttl(const sandboxer_sandbox *sandbox,
                      double seconds,
                      sandboxer_buffer **status,
                      sandboxer_error **error);

/**
 * Moves the sandbox among the modes "none", "allowlist" and "internet", and ends the connections that
 * are no longer allowed. Options: "mode", "allow". `status` may be NULL.
 */
int sandboxer_set_network(const sandboxer_sandbox *sandbox,
                          const char *options,
                          sandboxer_buffer **status,
                          sandboxer_error **error);

/**
 * Ends every process and keeps the files. It can be repeated, and has no options. `status` may be
 * NULL.
 */
int sandboxer_stop(const sandboxer_sandbox *sandbox,
                   const char *options,
                   sandboxer_buffer **status,
                   sandboxer_error **error);

/**
 * Starts a sandbox that has stopped or expired, on the same files. One that runs is left as it is.
 * Options: "ttl", "detach". `status` may be NULL; it has "unclean_stop" if the last writes may be
 * missing.
 */
int sandboxer_resume(const sandboxer_sandbox *sandbox,
                     const char *options,
                     sandboxer_buffer **status,
                     sandboxer_error **error);

/**
 * Kills what runs in the sandbox and removes its files. It can be repeated, and frees no handle.
 */
int sandboxer_destroy(const sandboxer_sandbox *sandbox, sandboxer_error **error);

/**
 * Frees the handle, and stops nothing.
 */
void sandboxer_sandbox_free(sandboxer_sandbox *sandbox);

/**
 * Takes a snapshot, also after the expiry. Options: "label", "kind", "replace". `cancel` and
 * `snapshot` may be NULL; that is JSON, with "snapshot_id", "label", "project", "automatic", "kind",
 * "size", "created_at", "sandbox_id" and "omits".
 */
int sandboxer_snapshot(const sandboxer_sandbox *sandbox,
                       const char *options,
                       const sandboxer_cancel *cancel,
                       sandboxer_buffer **snapshot,
                       sandboxer_error **error);

/**
 * Returns the sandbox's files to a snapshot, by id or label, and ends every process. `cancel`
 * may be NULL. It has no options.
 */
int sandboxer_rollback(const sandboxer_sandbox *sandbox,
                       const char *snapshot,
                       const char *options,
                       const sandboxer_cancel *cancel,
                       sandboxer_error **error);

/**
 * `sandboxer_rollback`, which also gives a snapshot of what was replaced. A rollback to that
 * snapshot undoes this one. `replaced` may be NULL.
 */
int sandboxer_rollback_report(const sandboxer_sandbox *sandbox,
                              const char *snapshot,
                              const char *options,
                              const sandboxer_cancel *cancel,
                              sandboxer_buffer **replaced,
                              sandboxer_error **error);

/**
 * Undoes all that a diff shows, and ends every process. It has no options. `cancel` and `replaced`
 * may be NULL; that is a snapshot of what was replaced.
 */
int sandboxer_rollback_to_start(const sandboxer_sandbox *sandbox,
                                const char *options,
                                const sandboxer_cancel *cancel,
                                sandboxer_buffer **replaced,
                                sandboxer_error **error);

/**
 * Creates a sandbox with the files that this one has now. Options: "name", "identity" (by default
 * the same), "detach". `cancel` may be NULL.
 */
int sandboxer_fork(const sandboxer_sandbox *sandbox,
                   const char *options,
                   const sandboxer_cancel *cancel,
                   sandboxer_sandbox **forked,
                   sandboxer_error **error);

/**
 * Gives every snapshot, oldest first, as a JSON list. It has no options.
 */
int sandboxer_broker_snapshots(const sandboxer_broker *broker,
                               const char *options,
                               sandboxer_buffer **snapshots,
                               sandboxer_error **error);

/**
 * Writes a snapshot to a file, whole or not at all, and without its credentials. Options:
 * "with_secrets". `cancel` may be NULL.
 */
int sandboxer_broker_export_snapshot(const sandboxer_broker *broker,
                                     const char *snapshot,
                                     const char *path,
                                     const char *options,
                                     const sandboxer_cancel *cancel,
                                     sandboxer_error **error);

/**
 * `sandboxer_broker_export_snapshot`, which also gives the snapshot. Its "withheld" names the
 * credentials that were left out. `exported` may be NULL.
 */
int sandboxer_broker_export_snapshot_report(const sandboxer_broker *broker,
                                            const char *snapshot,
                                            const char *path,
                                            const char *options,
                                            const sandboxer_cancel *cancel,
                                            sandboxer_buffer **exported,
                                            sandboxer_error **error);

/**
 * Adds the snapshot in a file. Options: "label", "project", "replace", "max_bytes". `cancel` and
 * `snapshot` may be NULL.
 */
int sandboxer_broker_import_snapshot(const sandboxer_broker *broker,
                                     const char *path,
                                     const char *options,
                                     const sandboxer_cancel *cancel,
                                     sandboxer_buffer **snapshot,
                                     sandboxer_error **error);

/**
 * Deletes a snapshot. Sandboxes that were made from it are not affected.
 */
int sandboxer_broker_delete_snapshot(const sandboxer_broker *broker,
                                     const char *snapshot,
                                     sandboxer_error **error);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* SANDBOXER_H */
