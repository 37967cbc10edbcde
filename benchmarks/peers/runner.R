# Time one R tool on one case: `Rscript runner.R FOLDER`. runner.py describes the protocol.

folder <- commandArgs(trailingOnly = TRUE)[1]
if (!requireNamespace("jsonlite", quietly = TRUE)) quit(status = 3)
job <- jsonlite::read_json(file.path(folder, "job.json"), simplifyVector = TRUE)
cores <- min(4, parallel::detectCores())

stan <- function(fitter, data, steps, formula, ...) {
  warmup <- min(steps, 500)
  fit <- fitter(as.formula(formula), data = data, chains = 4, cores = cores, seed = 1,
                warmup = warmup, iter = warmup + steps, refresh = 0, prior_intercept = NULL, ...)
  function() {
    draws <- as.array(fit)  # (draw, chain, parameter), coefficients first
    list(draws = aperm(draws, c(3, 1, 2)), coefficients = length(rstanarm::fixef(fit)))
  }
}

tools <- list(
  stan_glm = function(...) stan(rstanarm::stan_glm, ..., prior = NULL, QR = TRUE, mean_PPD = FALSE),
  stan_lm = function(...) stan(rstanarm::stan_lm, ..., prior = rstanarm::R2(0.5, "mean")),
  stan_hs = function(data, ...) {
    prior <- rstanarm::hs(global_scale = 1 / 9 / sqrt(nrow(data)), slab_scale = 2 * sd(data$y))
    stan(rstanarm::stan_glm, data, ..., prior = prior, mean_PPD = FALSE)
  },
  stan_lmer = function(...) stan(rstanarm::stan_glmer, ..., prior = NULL),
  lmer = function(data, steps, formula, reml = FALSE) {
    control <- lme4::lmerControl(calc.derivs = FALSE)
    fit <- lme4::lmer(as.formula(formula), data, REML = reml, control = control)
    function() list(mean = unname(lme4::fixef(fit)), sd = sqrt(diag(as.matrix(vcov(fit)))))
  },
  nlme = function(data, steps, fixed, ...) {
    others <- lapply(list(...), function(code) eval(parse(text = code)))
    fitter <- if (is.null(others$random)) nlme::gls else nlme::lme
    fit <- do.call(fitter, c(list(as.formula(fixed), quote(data)), others))
    function() {
      table <- unname(summary(fit)$tTable)
      list(mean = table[, 1], sd = table[, 2])
    }
  },
  gam = function(data, steps, formula) {
    mgcv::gam(as.formula(formula), data = data, method = "REML")
    list
  },
  bam = function(data, steps, k, discrete) {
    fit <- mgcv::bam(y ~ s(x, bs = "ps", k = k), data = data, discrete = discrete,
                     nthreads = if (discrete) cores else 1)
    function() {
      curve <- predict(fit, data.frame(x = seq(0.05, 0.95, length.out = 19)), se.fit = TRUE)
      list(mean = as.vector(curve$fit), sd = as.vector(curve$se.fit))
    }
  }
)

read_data <- function(path) {
  if (endsWith(path, ".csv")) return(read.csv(path))
  values <- readBin(path, "double", file.size(path) / 8)
  data <- as.data.frame(matrix(values, ncol = length(job$columns), byrow = TRUE))
  names(data) <- job$columns
  for (name in job$groups) data[[name]] <- factor(data[[name]])
  data
}

json <- function(x) jsonlite::toJSON(x, auto_unbox = TRUE, digits = NA)

name <- sub("R:", "", job[["function"]])
package <- switch(name, lmer = "lme4", gam = "mgcv", bam = "mgcv", nlme = "nlme", "rstanarm")
if (!suppressMessages(require(package, character.only = TRUE))) quit(status = 3)
versions <- list(R = format(getRversion()), `R's BLAS` = basename(extSoftVersion()[["BLAS"]]))
versions[[package]] <- format(packageVersion(package))
writeLines(json(versions), file.path(folder, "versions.json"))

for (i in seq_len(nrow(job$fits))) {
  data <- read_data(job$fits$data[i])
  file.create(file.path(folder, "clock"))
  start <- Sys.time()
  results <- do.call(tools[[name]], c(list(data = data, steps = job$fits$steps[i]), job$options))
  record <- list(seconds = as.numeric(Sys.time() - start, units = "secs"))
  file.create(file.path(folder, "clock"))
  if (job$fits$keep[i]) record <- c(record, results())
  if (!is.null(record$draws)) {
    writeBin(as.vector(record$draws), file.path(folder, paste0(i - 1, ".bin")))
    record$draws <- NULL
  }
  cat(json(record), "\n", file = file.path(folder, "fits.jsonl"), append = TRUE)
}
