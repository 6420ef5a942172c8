/* Broken rules, and faults that a test arms at named points inside the two libraries. */
#include "standin.h"

#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum Action { PASS, STALL, FAIL };

typedef struct {
    char name[32];
    enum Action action;
    int code;
    long visits;
} Point;

static Point points[256];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t rearmed = PTHREAD_COND_INITIALIZER;

void violation(const char *format, ...) {
    char text[512], path[4096];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    fprintf(stderr, "stand-in: %s\n", text);
    snprintf(path, sizeof path, "%s/violations", getenv("STANDIN_DIR"));
    FILE *file = fopen(path, "a");
    if (!file) abort();
    fprintf(file, "%s\n", text);
    fclose(file);
}

static Point *find_point(const char *name) {
    Point *point = points;
    while (point->name[0] && strcmp(point->name, name) != 0) point++;
    snprintf(point->name, sizeof point->name, "%s", name);
    return point;
}

int fault_point(const char *name) {
    pthread_mutex_lock(&lock);
    Point *point = find_point(name);
    point->visits++;
    while (point->action == STALL) pthread_cond_wait(&rearmed, &lock);
    int code = point->action == FAIL ? point->code : 0;
    pthread_mutex_unlock(&lock);
    return code;
}

void standinArm(const char *name, enum Action action, int code) {
    pthread_mutex_lock(&lock);
    Point *point = find_point(name);
    point->action = action;
    point->code = code;
    pthread_cond_broadcast(&rearmed);
    pthread_mutex_unlock(&lock);
}

long standinVisits(const char *name) {
    pthread_mutex_lock(&lock);
    long visits = find_point(name)->visits;
    pthread_mutex_unlock(&lock);
    return visits;
}
